// The kernels that widen fp8 keys and values. They take no mask.
#include "ops/attention/hopper/instantiate.cuh"

namespace tilewright::cuda::hopper {

// clang-format off
void add_paged_float8_kernels(OperatorList<AttentionProblem>& list) {
  constexpr Transport kFloat8 = Transport::kPagedFloat8;
  add<Config{.dim = 64, .float8_stages = 4, .held_columns = 64, .staged_columns = 0,
             .shapes_logits = true, .masks = Masks::kNone, .transport = kFloat8}>(list, 430);
  add<Config{.dim = 128, .held_columns = 96, .staged_columns = 0,
             .shapes_logits = true, .masks = Masks::kNone, .transport = kFloat8}>(list, 620);
  add<Config{.dim = 192, .value_dim = 128, .keys = 64, .held_columns = 128, .staged_columns = 0,
             .shapes_logits = true, .masks = Masks::kNone, .transport = kFloat8}>(list, 550);
  // With 256 columns of output, the registers that the wideners leave suffice for one consumer.
  add<Config{.dim = 256, .keys = 64, .consumers = 1, .staged_columns = 0,
             .shapes_logits = true, .masks = Masks::kNone, .transport = kFloat8}>(list, 350);
  // For decode. Two small CTAs to an SM have twice the wideners and softmaxes at work.
  add<Config{.dim = 64, .consumers = 1, .stages = 1, .float8_stages = 3, .ctas_per_sm = 2,
             .staged_columns = 0, .shapes_logits = true, .masks = Masks::kNone,
             .transport = kFloat8, .producer_registers = 32,
             .second_producer_registers = 40}>(list, 340);
  add<Config{.dim = 128, .keys = 64, .consumers = 1, .ctas_per_sm = 2, .held_columns = 64,
             .staged_columns = 0, .shapes_logits = true, .masks = Masks::kNone,
             .transport = kFloat8}>(list, 420);
}
// clang-format on

}  // namespace tilewright::cuda::hopper
