// The decode kernel as an operator of append_attention, which then takes one launch.
#include <cstdint>
#include <memory>

#include "cuda/tile/vector_rows.h"
#include "ops/append_attention/hopper/params.h"
#include "ops/append_attention/op.h"
#include "ops/attention/hopper/decode/launch.h"

namespace tilewright::cuda::decode {
namespace {

bool is_aligned_or_absent(const Matrix& matrix, DType dtype) {
  return matrix.data == nullptr ||
         (matrix.dtype == dtype && has_vector_rows(matrix.data, matrix.column, {matrix.row}));
}

class AppendOperator final : public Operator<AppendAttentionProblem> {
 public:
  AppendOperator() : Operator(description()) {}

  [[nodiscard]] std::string_view refusal(const AppendAttentionProblem& given,
                                         const Target& target) const override {
    const AttentionProblem& p = given.attention;
    if (const std::string_view reason = decode::refusal(p, target); !reason.empty()) return reason;
    const HeadTransform& transform = given.transform;
    if (transform.pairs > 0 && (transform.interleaved || transform.pairs % kChunk != 0)) {
      return "it turns halves, in multiples of 16 dims";
    }
    if (transform.pairs > 0 && transform.table_rows == 0) return "there are no positions";
    const DType dtype = p.q.dtype;
    const DType table = transform.cos_sin.dtype == DType::kFloat32 ? DType::kFloat32 : dtype;
    const bool fits = fits_rows(given.new_k, dtype, 1, p.kv_heads, p.q_rows, p.dim) &&
                      fits_rows(given.new_v, dtype, 1, p.kv_heads, p.q_rows, p.dim) &&
                      fits_words(transform.positions, p.q_rows) &&
                      is_aligned_or_absent(transform.q_norm, dtype) &&
                      is_aligned_or_absent(transform.k_norm, dtype) &&
                      is_aligned_or_absent(transform.cos_sin, table) &&
                      transform.cos_sin.row >= 0 &&
                      transform.cos_sin.row * transform.table_rows / kChunk < kNoSlot;
    return fits ? "" : "it needs one type throughout, aligned rows, and no tensor over 64 GiB";
  }

  [[nodiscard]] double cost(const AppendAttentionProblem& given,
                            const Target& target) const override {
    return decode::cost(given.attention, target, /*bytes_per_microsecond=*/3.0e6);
  }

  void run(const AppendAttentionProblem& given, const Launch& launch) const override {
    const AttentionProblem& problem = given.attention;
    const HeadTransform& transform = given.transform;
    const AppendParams params{make_params(problem, launch.target),
                              transform,
                              rows_of(given.new_k),
                              rows_of(given.new_v),
                              words_of(transform.positions),
                              static_cast<std::uint32_t>(transform.cos_sin.row / kChunk)};
    launch_kernel(append_kernel_for(problem.q.dtype, problem.dim), shape_of(params), launch,
                  params);
  }
};

}  // namespace
}  // namespace tilewright::cuda::decode

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AppendAttentionProblem>& list) {
  list.push_back(std::make_unique<decode::AppendOperator>());
}

}  // namespace tilewright::cuda
