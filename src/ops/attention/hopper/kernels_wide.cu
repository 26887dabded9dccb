// The kernels for head dims over 256: with V apart from K, and with V as K's first columns (MLA).
#include "ops/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

// clang-format off
void add_wide_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kPaged = Transport::kPaged;
  add<Config{.dim = 576, .value_dim = 512, .keys = 64, .stages = 1, .held_columns = 128,
             .staged_columns = 0, .shapes_logits = true, .transport = kPaged}>(list, 450);
  add<Config{.dim = 576, .value_dim = 512, .keys = 64, .held_columns = 128, .staged_columns = 0,
             .shapes_logits = true, .transport = kPaged, .values_in_keys = true}>(list, 560);
  add<Config{.dim = 576, .value_dim = 512, .keys = 64, .held_columns = 128, .staged_columns = 0,
             .shapes_logits = true, .masks = Masks::kNone, .transport = Transport::kPagedFloat8,
             .values_in_keys = true}>(list, 480);
  add<Config{.dim = 512, .keys = 32, .stages = 1, .float8_stages = 2, .held_columns = 128,
             .staged_columns = 0, .shapes_logits = true, .masks = Masks::kNone,
             .transport = Transport::kPagedFloat8}>(list, 300);
}
// clang-format on

}  // namespace tilewright::cuda::hopper
