#include "ops/append_attention/steps.h"

#include "core/host_device.h"

namespace tilewright {

AppendSteps::AppendSteps(const AppendAttentionProblem& problem, const Target& target,
                         std::uintptr_t base)
    : append{.attention = problem.attention,
             .new_k = problem.new_k,
             .new_v = problem.new_v,
             .transform = problem.transform},
      attention(problem.attention) {
  const auto take = [&](std::size_t size) {
    void* address = reinterpret_cast<void*>(base + bytes);
    bytes += round_up(size, kAlignment);
    return address;
  };
  if (problem.transform.pairs > 0 || problem.transform.q_norm.data != nullptr) {
    const std::int64_t row = std::int64_t{attention.heads} * attention.dim;
    const DType dtype = attention.q.dtype;
    attention.q =
        append.q_copy = {.data = take(std::size_t{1} * attention.q_rows * row * size_of(dtype)),
                         .head = attention.heads > 1 ? attention.dim : 0,
                         .row = attention.q_rows > 1 ? row : 0,
                         .dtype = dtype};
  }
  // The CPU has already thrown for a wrong length.
  if (target.sm != 0 && attention.batch > 0) {
    append.checked_lengths =
        static_cast<std::int32_t*>(take(attention.batch * sizeof(std::int32_t)));
    attention.kv_lens = {.data = append.checked_lengths, .row = attention.batch > 1 ? 1 : 0};
  }
}

}  // namespace tilewright
