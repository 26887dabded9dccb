// The row kernels that take every option: for 16-bit keys, for fp8 caches, and for wide heads.
#include "cuda/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

void add_shaped_row_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kRows = Transport::kRows;
  add<Config{.dim = 128, .stages = 3, .shapes_logits = true, .transport = kRows}>(list, 490);
  add<Config{.dim = 256, .keys = 64, .shapes_logits = true, .transport = kRows}>(list, 530);

  constexpr Transport kFloat8 = Transport::kFloat8Rows;
  add<Config{.dim = 64, .stages = 2, .shapes_logits = true, .transport = kFloat8}>(list, 330);
  add<Config{.dim = 128, .shapes_logits = true, .transport = kFloat8}>(list, 450);
  add<Config{.dim = 256, .keys = 64, .consumers = 1, .shapes_logits = true, .transport = kFloat8}>(list, 350);

  add<Config{.dim = 576, .value_dim = 512, .keys = 64, .stages = 1, .shapes_logits = true, .transport = kRows}>(list, 450);
  add<Config{.dim = 576, .value_dim = 512, .keys = 64, .held_columns = 64, .shapes_logits = true, .transport = kRows, .values_in_keys = true}>(list, 560);
}

}  // namespace tilewright::cuda::hopper
