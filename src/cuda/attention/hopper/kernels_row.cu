// The kernels for plain paged attention, and for any call that gains from split keys.
#include "cuda/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

void add_row_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kRows = Transport::kRows;
  add<Config{.dim = 64, .stages = 4, .held_columns = 64, .transport = kRows}>(list, 460);
  add<Config{.dim = 128, .stages = 3, .held_columns = 128, .transport = kRows}>(list, 620);
  add<Config{.dim = 192, .value_dim = 128, .held_columns = 128, .transport = kRows}>(list, 630);
  add<Config{.dim = 256, .keys = 64, .overlaps_tiles = false, .transport = kRows}>(list, 600);
}

}  // namespace tilewright::cuda::hopper
