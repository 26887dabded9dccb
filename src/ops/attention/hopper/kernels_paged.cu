// The kernels for paged attention over 16-bit caches, and for any call that gains from split-KV.
#include "ops/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

// clang-format off
void add_paged_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kPaged = Transport::kPaged;
  add<Config{.dim = 64, .stages = 4, .held_columns = 64, .transport = kPaged}>(list, 460);
  add<Config{.dim = 64, .stages = 4, .held_columns = 64, .shapes_logits = true,
             .transport = kPaged}>(list, 400);
  add<Config{.dim = 64, .keys = 64, .consumers = 4, .stages = 4, .transport = kPaged}>(list, 570);
  // For decode over few keys, where one CTA would mostly wait for its own latencies.
  add<Config{.dim = 64, .consumers = 1, .stages = 3, .ctas_per_sm = 2, .held_columns = 64,
             .staged_columns = 0, .shapes_logits = true, .transport = kPaged}>(list, 340);
  add<Config{.dim = 128, .keys = 64, .consumers = 3, .stages = 4, .held_columns = 64,
             .transport = kPaged}>(list, 660);
  add<Config{.dim = 128, .held_columns = 128, .transport = kPaged}>(list, 625);
  add<Config{.dim = 128, .shapes_logits = true, .transport = kPaged}>(list, 490);
  add<Config{.dim = 192, .value_dim = 128, .held_columns = 128, .staged_columns = 64,
             .transport = kPaged}>(list, 645);
  // With 256 columns of output, too few registers are left for a mask, or for staging.
  add<Config{.dim = 256, .keys = 64, .staged_columns = 0, .shapes_logits = true,
             .masks = Masks::kNone, .transport = kPaged}>(list, 600);
}
// clang-format on

}  // namespace tilewright::cuda::hopper
