// The kernels for plain dense and packed attention. To add a head dim, add a line.
#include "ops/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

// clang-format off
void add_tma_kernels(OperatorList<AttentionProblem>& list) {
  // With more consumers, each KV block is loaded less often, which saves power. Two suit a launch
  // of few tiles, and one suits decode.
  add<Config{.dim = 64, .keys = 64, .consumers = 4, .stages = 4}>(list, 600);
  add<Config{.dim = 64, .stages = 3, .held_columns = 64}>(list, 480);
  add<Config{.dim = 96, .keys = 96, .consumers = 3}>(list, 640);
  add<Config{.dim = 128, .keys = 64, .consumers = 3, .stages = 4, .held_columns = 64}>(list, 710);
  add<Config{.dim = 128, .held_columns = 128}>(list, 670);
  add<Config{.dim = 128, .keys = 64, .consumers = 1, .stages = 3, .ctas_per_sm = 2,
             .held_columns = 128, .staged_columns = 0}>(list, 440);
  add<Config{.dim = 192, .value_dim = 128, .held_columns = 128, .staged_columns = 64}>(list, 700);
  add<Config{.dim = 192, .keys = 96, .held_columns = 128}>(list, 700);
  add<Config{.dim = 256, .keys = 64, .held_columns = 128, .producer_registers = 24}>(list, 650);
  add<Config{.dim = 256, .keys = 64, .cluster = 2, .held_columns = 128, .overlaps_tiles = false,
             .producer_registers = 24}>(list, 700);
}
// clang-format on

}  // namespace tilewright::cuda::hopper
