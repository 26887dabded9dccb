// Sparse attention on the CPU, with dense attention's inner loops. A task is one panel of a query's
// heads. It gathers the query's keys in fp32, a KV block at a time.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <memory>
#include <string>
#include <string_view>

#include "core/floats.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/attention/cpu/loops.h"
#include "ops/sparse_attention/op.h"
#include "ops/sparse_cache/host_key.h"

namespace tilewright::cpu {
namespace {

constexpr int kKvBlockKeys = 64;
constexpr int kKeyStride = kMaxKeyDim + kMaxLanes;  ///< An odd number of cache lines.
constexpr int kExactChunk = 32;                     ///< For fp32, whose result shows long sums.
constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// One thread's memory.
struct alignas(kCacheLine) Scratch {
  std::array<float, std::size_t{kMaxKeyDim} * kMaxPanelRows> queries;
  std::array<float, std::size_t{kMaxValueDim} * kMaxPanelRows> sums;
  std::array<float, std::size_t{kKvBlockKeys} * kKeyStride> keys;
  std::array<float, std::size_t{kKvBlockKeys} * kMaxPanelRows> scores;
};

class Task {
 public:
  Task(const SparseAttentionProblem& problem, const AttentionKernels& kernels, Scratch& scratch,
       int query, Range heads)
      : p_(problem), kernels_(kernels), scratch_(scratch), query_(query), first_head_(heads.begin) {
    panel_ = {.rows = heads.size(),
              .width = round_up(heads.size(), kernels.lanes),
              .queries = scratch.queries.data(),
              .sums = scratch.sums.data()};
    if (p_.q.dtype == DType::kFloat32) panel_.chunk = kExactChunk;
    panel_.maximum.fill(static_cast<float>(kHidden));
  }

  void run() {
    start();
    int held = 0;
    for_each_key(p_, query_, [&](const KeyCache& cache, Place place) {
      read_key(cache, place, kernels_, &scratch_.keys[held * kKeyStride]);
      if (++held < kKvBlockKeys) return;
      step(held);
      held = 0;
    });
    if (held > 0) step(held);
    for (int row = 0; row < panel_.rows; ++row) finish(row);
  }

 private:
  [[nodiscard]] std::int64_t row_offset(const Strided& tensor, int row) const {
    return tensor.offset(0, first_head_ + row, query_);
  }

  void start() {
    // A small scale's power of two goes into Q, exactly, so q.k cannot overflow if the logit fits.
    const float query_scale =
        p_.scale == 0 ? 1 : std::ldexp(1.0F, clamp(std::ilogb(p_.scale), -126, 0));
    logits_.scale = static_cast<float>(p_.scale / query_scale);
    std::fill_n(panel_.queries, panel_.width * p_.dim, 0.0F);
    std::fill_n(panel_.sums, panel_.width * p_.value_dim, 0.0F);
    for (int row = 0; row < panel_.rows; ++row) {
      kernels_.read(row_of(p_.q, row_offset(p_.q, row), p_.dim), line_.data());
      for (int d = 0; d < p_.dim; ++d) {
        panel_.queries[(d * panel_.width) + row] = line_[d] * query_scale;
      }
    }
  }

  void step(int keys) {
    const auto first_dims = [&](int dim) {
      return KvBlock{.data = scratch_.keys.data(), .stride = kKeyStride, .keys = keys, .dim = dim};
    };
    kernels_.score(panel_, first_dims(p_.dim), scratch_.scores.data());
    kernels_.softmax(panel_, logits_, keys, scratch_.scores.data());
    kernels_.accumulate(panel_, first_dims(p_.value_dim), scratch_.scores.data());
  }

  void finish(int row) {
    const double sink = p_.sinks.data != nullptr
                            ? host::load(p_.sinks, p_.sinks.offset(0, first_head_ + row))
                            : kHidden;
    double lse = sink;
    float factor = 0;
    if (panel_.total[row] != 0) {
      const double maximum = max<double>(panel_.maximum[row], sink);
      const double rescale = std::exp(panel_.maximum[row] - maximum);
      const double total = (panel_.total[row] * rescale) + std::exp(sink - maximum);
      lse = maximum + std::log(total);
      factor = static_cast<float>(rescale / total);
    }
    for (int d = 0; d < p_.value_dim; ++d)
      line_[d] = panel_.sums[(d * panel_.width) + row] * factor;
    kernels_.write(line_.data(), row_of(p_.out, row_offset(p_.out, row), p_.value_dim));
    if (p_.lse.data != nullptr) host::store(p_.lse, row_offset(p_.lse, row), lse);
    if (p_.max_logits.data != nullptr) {
      const float total = panel_.total[row];
      host::store(p_.max_logits, row_offset(p_.max_logits, row),
                  std::isnan(total) ? total : panel_.maximum[row]);
    }
  }

  const SparseAttentionProblem& p_;
  const AttentionKernels& kernels_;
  Scratch& scratch_;
  int query_, first_head_;
  Panel panel_;
  Logits logits_{};
  std::array<float, kMaxKeyDim> line_;
};

double steps(const SparseAttentionProblem& problem) {
  return 1.0 * problem.queries * problem.heads * (problem.width() + 1) *
         (problem.dim + problem.value_dim);
}

class SparseAttentionOperator final : public Operator<SparseAttentionProblem> {
 public:
  explicit SparseAttentionOperator(const InstructionSet& set)
      : Operator({.name = "cpu." + std::string(set.name),
                  .backend = Backend::kCpu,
                  .tile_rows = kPanelVectors * set.loops().lanes,
                  .tile_columns = kKvBlockKeys}),
        set_(set),
        kernels_(set.kernels_with<AttentionLoops>()) {}

  [[nodiscard]] std::string_view refusal(const SparseAttentionProblem& /*problem*/,
                                         const Target& /*target*/) const override {
    return set_.refusal();
  }

  [[nodiscard]] double cost(const SparseAttentionProblem& problem,
                            const Target& target) const override {
    return microseconds_for(steps(problem), set_, target);
  }

  [[nodiscard]] std::size_t workspace_size(const SparseAttentionProblem& problem,
                                           const Target& target) const override {
    return (threads_for(steps(problem), target) * sizeof(Scratch)) + kCacheLine;
  }

  void run(const SparseAttentionProblem& problem, const Launch& launch) const override {
    const int threads = threads_for(steps(problem), launch.target);
    auto* scratch = reinterpret_cast<Scratch*>(
        aligned_floats(launch.workspace, threads * sizeof(Scratch) / sizeof(float)));
    const int rows = info().tile_rows;
    const int panels = ceil_div(problem.heads, rows);
#pragma omp parallel for num_threads(threads) schedule(dynamic) default(none) \
    shared(problem, scratch, rows, panels)
    for (int task = 0; task < problem.queries * panels; ++task) {
      const int first = task % panels * rows;
      Task(problem, kernels_, scratch[omp_get_thread_num()], task / panels,
           {.begin = first, .end = min(first + rows, problem.heads)})
          .run();
    }
  }

 private:
  InstructionSet set_;
  AttentionKernels kernels_;
};

}  // namespace

void add_operators(OperatorList<SparseAttentionProblem>& list) {
  for (const InstructionSet& set : instruction_sets()) {
    list.push_back(std::make_unique<SparseAttentionOperator>(set));
  }
}

}  // namespace tilewright::cpu
