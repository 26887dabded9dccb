// The kernels for dense and packed attention with softcap, ALiBi or a mask.
#include "ops/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

// clang-format off
void add_shaped_tma_kernels(OperatorList<AttentionProblem>& list) {
  add<Config{.dim = 64, .keys = 64, .consumers = 3, .stages = 4, .held_columns = 64,
             .shapes_logits = true}>(list, 380);
  add<Config{.dim = 128, .keys = 64, .consumers = 3, .stages = 4,
             .shapes_logits = true}>(list, 560);
  add<Config{.dim = 128, .held_columns = 128, .shapes_logits = true, .masks = Masks::kBool,
             .overlaps_tiles = true, .overlaps_pv = true}>(list, 640);
  add<Config{.dim = 256, .keys = 64, .shapes_logits = true, .producer_registers = 24}>(list, 560);
}
// clang-format on

}  // namespace tilewright::cuda::hopper
