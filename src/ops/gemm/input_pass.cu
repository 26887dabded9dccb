#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "cuda/pdl.cuh"
#include "cuda/tile/chunk.cuh"
#include "ops/gemm/input_pass.h"

namespace tilewright::cuda::narrow_gemm {
namespace {

constexpr int kThreads = 256;
constexpr std::size_t kAlignment = 256;

/// A GEMM as the pass, and then `product`.
struct Steps {
  /// Operators may look at alignment, so until there is a workspace `base` stands in for one.
  explicit Steps(const GemmProblem& given, std::uintptr_t base = kAlignment)
      : problem(given), product(given) {
    const bool varies = given.a.batch != 0 || given.packing.order_batch != 0 ||
                        (given.a_scale.varies_with_k() && given.a_scale.batch != 0);
    matrices = varies && !given.grouped ? given.batch : 1;
    const DType dtype = given.packed() ? given.a.dtype : DType::kBFloat16;
    const auto pitch = round_up<std::int64_t>(given.k, kChunkSize);
    product.a = {.data = reinterpret_cast<void*>(base),
                 .batch = matrices > 1 ? pitch * given.rows : 0,
                 .row = given.rows > 1 ? pitch : 0,
                 .column = 1,
                 .dtype = dtype};
    product.packing.order = nullptr;
    product.packing.order_batch = 0;
    product.a_block = kScaleBlock;
    if (given.a_scale.varies_with_k()) product.a_scale = {};
    chunks = pitch / kChunkSize * given.rows * matrices;
    bytes = round_up<std::size_t>(chunks * kChunkSize * size_of(dtype), kAlignment);
  }

  GemmProblem problem, product;
  int matrices;
  std::int64_t chunks;
  std::size_t bytes;
};

/// The last group that starts at or before the row. Around wrong offsets, any will do.
TW_DEVICE int group_of(const GemmProblem& problem, int row) {
  int group = 0;
  for (int last = problem.batch - 1; group < last;) {
    const int middle = last - ((last - group) / 2);
    if (problem.groups().end_of(middle - 1) <= row) {
      group = middle;
    } else {
      last = middle - 1;
    }
  }
  return group;
}

__global__ void __launch_bounds__(kThreads) input_kernel(const __grid_constant__ Steps steps) {
  const GemmProblem& problem = steps.problem;
  const Matrix& a = problem.a;
  const std::int64_t index = (std::int64_t{blockIdx.x} * kThreads) + threadIdx.x;
  const int across = ceil_div(problem.k, kChunkSize);
  const int k = static_cast<int>(index % across) * kChunkSize;
  const auto row = static_cast<int>(index / across % problem.rows);
  const auto batch = static_cast<int>(index / across / problem.rows);
  pdl_prologue();
  if (index >= steps.chunks) return;

  float values[kChunkSize];
  if (problem.packed()) {
    const bool by_group = problem.grouped && problem.packing.order_batch != 0;
    const int matrix = by_group ? group_of(problem, row) : batch;
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      const int column = problem.packing.column_of_a(matrix, min(k + i, problem.k - 1), problem.k);
      values[i] = load_float(a, a.offset(batch, row, column));
    }
  } else {
    const std::int64_t offset = a.offset(batch, row, k);
    a.dtype == DType::kFloat8E4M3 ? Chunk<Float8E4M3>::load(a, offset, problem.k - k).to(values)
                                  : Chunk<Float8E5M2>::load(a, offset, problem.k - k).to(values);
    const OperandScale& scale = problem.a_scale;
    const float factor = scale.varies_with_k() ? scale.at(batch, row, k / problem.a_block) : 1.0F;
    TW_UNROLL for (float& value : values) value *= factor;
  }
  store_floats(values, steps.product.a, steps.product.a.offset(batch, row, k), kChunkSize);
}

class WithInputPass final : public Operator<GemmProblem> {
 public:
  WithInputPass(std::unique_ptr<const Operator> gemm, bool widens_float8)
      : Operator(gemm->info()), gemm_(std::move(gemm)), widens_float8_(widens_float8) {}

  [[nodiscard]] std::string_view refusal(const GemmProblem& problem,
                                         const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->refusal(problem, target);
    if (problem.a_rows != nullptr) return "gathers no rows that need a pass";
    return gemm_->refusal(Steps(problem).product, target);
  }

  [[nodiscard]] double cost(const GemmProblem& problem, const Target& target) const override {
    constexpr double kLaunch = 1.5;
    constexpr double kByte = 7e-7;
    if (!needs_pass(problem)) return gemm_->cost(problem, target);
    const Steps steps(problem);
    return kLaunch + (kByte * static_cast<double>(steps.bytes)) +
           gemm_->cost(steps.product, target);
  }

  [[nodiscard]] std::size_t workspace_size(const GemmProblem& problem,
                                           const Target& target) const override {
    if (!needs_pass(problem)) return gemm_->workspace_size(problem, target);
    const Steps steps(problem);
    return kAlignment + steps.bytes + gemm_->workspace_size(steps.product, target);
  }

  void run(const GemmProblem& problem, const Launch& launch) const override {
    if (!needs_pass(problem)) return gemm_->run(problem, launch);
    const auto base = round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), kAlignment);
    const Steps steps(problem, base);
    launch_with_pdl(input_kernel, grid_of(ceil_div<std::int64_t>(steps.chunks, kThreads), kThreads),
                    launch, steps);
    Launch rest = launch;
    rest.workspace = reinterpret_cast<void*>(base + steps.bytes);
    gemm_->run(steps.product, rest);
  }

 private:
  [[nodiscard]] bool needs_pass(const GemmProblem& problem) const {
    if (problem.k == 0) return false;
    if (problem.packed()) return problem.packing.order != nullptr;
    return widens_float8_ && features_of(problem) == kSmallScaleBlocks &&
           problem.out.dtype == DType::kBFloat16;
  }

  std::unique_ptr<const Operator> gemm_;
  bool widens_float8_;
};

}  // namespace

void add_input_pass(OperatorList<GemmProblem>& list, bool widens_float8) {
  for (auto& gemm : list) gemm = std::make_unique<WithInputPass>(std::move(gemm), widens_float8);
}

}  // namespace tilewright::cuda::narrow_gemm
