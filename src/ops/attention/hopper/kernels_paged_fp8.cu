// The kernels for fp8 caches. Only paged calls have those, and they have no mask.
#include "ops/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

// clang-format off
void add_paged_float8_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kFloat8 = Transport::kPagedFloat8;
  add<Config{.dim = 64, .held_columns = 64, .staged_columns = 0, .shapes_logits = true,
             .takes_masks = false, .transport = kFloat8}>(list, 400);
  add<Config{.dim = 128, .held_columns = 64, .staged_columns = 0, .shapes_logits = true,
             .takes_masks = false, .transport = kFloat8}>(list, 530);
  // Shared memory has room for the queries of one consumer.
  add<Config{.dim = 256, .keys = 64, .consumers = 1, .staged_columns = 0, .shapes_logits = true,
             .takes_masks = false, .transport = kFloat8}>(list, 350);
}
// clang-format on

}  // namespace tilewright::cuda::hopper
