#include "ops/append_attention/steps.h"

#include "core/host_device.h"

namespace tilewright {

AppendSteps::AppendSteps(const AppendAttentionProblem& problem, const Target& target,
                         std::uintptr_t base)
    : append{.attention = problem.attention,
             .transform = problem.transform,
             .page_size = Divisor(problem.attention.page_size)},
      attention(problem.attention) {
  const auto take = [&](std::size_t size) {
    void* address = reinterpret_cast<void*>(base + bytes);
    bytes += round_up(size, kAlignment);
    return address;
  };
  const auto add_group = [&](int index, int heads, HeadGroup group) {
    group.first_head = append.heads;
    append.groups[index] = group;
    append.heads += heads;
  };

  const HeadTransform& transform = problem.transform;
  if (transform.pairs > 0 || transform.q_norm.data != nullptr) {
    const std::int64_t row = std::int64_t{attention.heads} * attention.dim;
    const DType dtype = attention.q.dtype;
    attention.q = {.data = take(std::size_t{1} * attention.q_rows * row * size_of(dtype)),
                   .head = attention.heads > 1 ? attention.dim : 0,
                   .row = attention.q_rows > 1 ? row : 0,
                   .dtype = dtype};
    add_group(AppendProblem::kQueries, attention.heads,
              {.source = problem.attention.q,
               .destination = attention.q,
               .norm = transform.q_norm,
               .width = attention.dim,
               .pairs = transform.pairs});
  }
  add_group(AppendProblem::kKeys, attention.kv_heads,
            {.source = problem.new_k,
             .destination = attention.k,
             .norm = transform.k_norm,
             .scale = attention.k_scale,
             .width = attention.dim,
             .pairs = transform.pairs});
  add_group(AppendProblem::kValues, attention.kv_heads,
            {.source = problem.new_v,
             .destination = attention.v,
             .scale = attention.v_scale,
             .width = attention.value_dim});

  // The CPU has already thrown for a wrong length.
  if (target.sm != 0 && attention.batch > 0) {
    append.checked_lengths =
        static_cast<std::int32_t*>(take(attention.batch * sizeof(std::int32_t)));
    attention.kv_lens = {.data = append.checked_lengths, .row = attention.batch > 1 ? 1 : 0};
  }
}

}  // namespace tilewright
