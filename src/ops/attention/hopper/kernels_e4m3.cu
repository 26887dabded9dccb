// The kernels whose GEMMs run in fp8, for e4m3 queries, keys and values. A KV block's P V needs an
// accumulator of its own, which leaves no room for heads over 128.
#include "ops/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

// clang-format off
void add_e4m3_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kE4M3 = Transport::kPagedE4M3;
  add<Config{.dim = 64, .stages = 4, .held_columns = 64, .shapes_logits = true,
             .masks = Masks::kNone, .overlaps_pv = true, .transport = kE4M3}>(list, 440);
  add<Config{.dim = 128, .stages = 3, .shapes_logits = true, .masks = Masks::kNone,
             .overlaps_pv = true, .transport = kE4M3, .producer_registers = 24}>(list, 850);
}
// clang-format on

}  // namespace tilewright::cuda::hopper
