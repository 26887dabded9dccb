// The kernels for plain dense and packed attention. To add a head dim, add a line.
#include "cuda/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

void add_box_kernels(OperatorList<AttentionProblem>& list) {
  add<Config{.dim = 64, .consumers = 3, .stages = 3}>(list, 550);
  add<Config{.dim = 96, .held_columns = 96}>(list, 600);
  add<Config{.dim = 128, .held_columns = 128}>(list, 660);
  add<Config{.dim = 128, .cluster = 2, .held_columns = 128}>(list, 670);
  add<Config{.dim = 192, .value_dim = 128, .held_columns = 192, .staged_columns = 64}>(list, 680);
  add<Config{.dim = 256, .keys = 64, .cluster = 2}>(list, 670);
}

}  // namespace tilewright::cuda::hopper
