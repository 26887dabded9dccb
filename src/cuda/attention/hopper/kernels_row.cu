// The kernels for paged attention over 16-bit caches, and for any call that gains from split keys.
#include "cuda/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

void add_row_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kRows = Transport::kRows;
  add<Config{.dim = 64, .stages = 4, .held_columns = 64, .transport = kRows}>(list, 460);
  add<Config{.dim = 128, .held_columns = 128, .transport = kRows}>(list, 620);
  add<Config{.dim = 128, .shapes_logits = true, .transport = kRows}>(list, 490);
  add<Config{.dim = 192, .value_dim = 128, .held_columns = 128, .transport = kRows}>(list, 630);
  // With 256 columns of output, too few registers are left for a mask.
  add<Config{
      .dim = 256, .keys = 64, .shapes_logits = true, .takes_masks = false, .transport = kRows}>(
      list, 530);
}

}  // namespace tilewright::cuda::hopper
