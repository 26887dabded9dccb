// The indexer on the CPU, a query at a time. Attention's Q K scores a block of keys with a lane for
// each head, and a heap keeps the best so far, so no row of scores is ever stored.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/attention/cpu/loops.h"
#include "ops/index_top_k/op.h"
#include "ops/route/scores.h"
#include "ops/sparse_cache/host_key.h"

namespace tilewright::cpu {
namespace {

constexpr int kBlockKeys = 64;
constexpr int kKeyStride = kMaxIndexDim + kMaxLanes;  ///< An odd number of cache lines.

/// The best keys of those offered so far.
class BestKeys {
 public:
  /// A score above a position's complement, so that a tie goes to the lower position.
  using Entry = std::uint64_t;

  explicit BestKeys(std::span<Entry> room) : heap_(room) { std::ranges::fill(heap_, 0); }

  void offer(int position, float score) {
    const Entry entry = (Entry{routing::key_of(score)} << 32) | ~static_cast<unsigned>(position);
    if (entry < heap_.front()) return;
    std::ranges::pop_heap(heap_, std::greater{});
    heap_.back() = entry;
    std::ranges::push_heap(heap_, std::greater{});
  }

  /// Ends the heap. At least as many keys have been offered as it has room for.
  void write(const IndexProblem& problem, int query) {
    const auto position_of = [](Entry entry) { return static_cast<int>(~entry); };
    std::ranges::sort(heap_, {}, position_of);
    for (int rank = 0; rank < problem.top_k; ++rank) {
      problem.position(query, rank) = position_of(heap_[rank]);
    }
  }

 private:
  std::span<Entry> heap_;
};

/// One thread's memory. Its heap follows.
struct alignas(kCacheLine) Scratch {
  std::array<float, std::size_t{kMaxIndexDim} * kMaxIndexHeads> queries;
  std::array<float, std::size_t{kBlockKeys} * kKeyStride> keys;
  std::array<float, std::size_t{kBlockKeys} * kMaxPanelRows> dots;
  std::array<float, kMaxIndexHeads> weights;
};

class Scorer {
 public:
  Scorer(const IndexProblem& problem, const AttentionKernels& kernels, Scratch& scratch, int query)
      : p_(problem), kernels_(kernels), scratch_(scratch) {
    scratch.queries.fill(0.0F);
    kernels.read(row_of(p_.weights, p_.weights.offset(0, query, 0), p_.heads),
                 scratch.weights.data());
    std::array<float, kMaxIndexDim> line;
    for (int first = 0; first < p_.heads; first += panel_rows()) {
      const Panel panel = panel_from(first);
      for (int row = 0; row < panel.rows; ++row) {
        kernels.read(row_of(p_.q, p_.q.offset(0, first + row, query), p_.cache.dim), line.data());
        for (int d = 0; d < p_.cache.dim; ++d) panel.queries[(d * panel.width) + row] = line[d];
      }
    }
  }

  [[nodiscard]] std::array<float, kBlockKeys> scores(int request, Range keys) const {
    for (int i = 0; i < keys.size(); ++i) {
      read_key(p_.cache, p_.place_of(request, keys.begin + i), kernels_,
               &scratch_.keys[i * kKeyStride]);
    }
    const KvBlock block{.data = scratch_.keys.data(),
                        .stride = kKeyStride,
                        .keys = keys.size(),
                        .dim = p_.cache.dim};
    std::array<float, kBlockKeys> totals{};
    for (int first = 0; first < p_.heads; first += panel_rows()) {
      const Panel panel = panel_from(first);
      kernels_.score(panel, block, scratch_.dots.data());
      for (int i = 0; i < keys.size(); ++i) {
        totals[i] += weigh(&scratch_.dots[i * panel.width], &scratch_.weights[first], panel.rows);
      }
    }
    return totals;
  }

 private:
  [[nodiscard]] int panel_rows() const { return kPanelVectors * kernels_.lanes; }

  [[nodiscard]] Panel panel_from(int first_head) const {
    const int rows = min(panel_rows(), p_.heads - first_head);
    return {.rows = rows,
            .width = round_up(rows, kernels_.lanes),
            .queries = &scratch_.queries[first_head * kMaxIndexDim]};
  }

  static float weigh(const float* dots, const float* weights, int count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; ++i) sum += weights[i] * max(dots[i], 0.0F);
    return sum;
  }

  const IndexProblem& p_;
  const AttentionKernels& kernels_;
  Scratch& scratch_;
};

void choose(const IndexProblem& problem, const AttentionKernels& kernels, Scratch& scratch,
            int query) {
  const int request = request_of(problem, query);
  const int keys = request < 0 ? 0 : problem.keys_of(query);
  if (keys <= problem.top_k) {
    for (int rank = 0; rank < problem.top_k; ++rank) {
      problem.position(query, rank) = rank < keys ? rank : -1;
    }
    return;
  }
  const Scorer scorer(problem, kernels, scratch, query);
  BestKeys best({reinterpret_cast<BestKeys::Entry*>(&scratch + 1), std::size_t(problem.top_k)});
  for (int first = 0; first < keys; first += kBlockKeys) {
    const Range block{.begin = first, .end = min(first + kBlockKeys, keys)};
    const std::array scores = scorer.scores(request, block);
    for (int i = 0; i < block.size(); ++i) best.offer(first + i, scores[i]);
  }
  best.write(problem, query);
}

double steps(const IndexProblem& problem) {
  return 1.0 * problem.queries * problem.heads * (problem.most_keys + 1) * problem.cache.dim;
}

std::size_t bytes_for_a_thread(const IndexProblem& problem) {
  const std::size_t heap = min(problem.top_k, problem.most_keys) * sizeof(BestKeys::Entry);
  return sizeof(Scratch) + round_up<std::size_t>(heap, kCacheLine);
}

int threads_for(const IndexProblem& problem, const Target& target) {
  const auto fitting = (kMaxIndexWorkspace - kCacheLine) / bytes_for_a_thread(problem);
  return min(cpu::threads_for(steps(problem), target), static_cast<int>(fitting));
}

class IndexOperator final : public Operator<IndexProblem> {
 public:
  explicit IndexOperator(const InstructionSet& set)
      : Operator({.name = "cpu." + std::string(set.name),
                  .backend = Backend::kCpu,
                  .tile_rows = 1,
                  .tile_columns = kBlockKeys}),
        set_(set),
        kernels_(set.kernels_with<AttentionLoops>()) {}

  [[nodiscard]] std::string_view refusal(const IndexProblem& /*problem*/,
                                         const Target& /*target*/) const override {
    return set_.refusal();
  }

  [[nodiscard]] double cost(const IndexProblem& problem, const Target& target) const override {
    return microseconds_for(steps(problem), set_, target);
  }

  [[nodiscard]] std::size_t workspace_size(const IndexProblem& problem,
                                           const Target& target) const override {
    return (threads_for(problem, target) * bytes_for_a_thread(problem)) + kCacheLine;
  }

  void run(const IndexProblem& problem, const Launch& launch) const override {
    const int threads = threads_for(problem, launch.target);
    const std::size_t floats = bytes_for_a_thread(problem) / sizeof(float);
    float* memory = aligned_floats(launch.workspace, threads * floats);
#pragma omp parallel for num_threads(threads) schedule(dynamic) default(none) \
    shared(problem, memory, floats)
    for (int query = 0; query < problem.queries; ++query) {
      auto* scratch = reinterpret_cast<Scratch*>(memory + (omp_get_thread_num() * floats));
      choose(problem, kernels_, *scratch, query);
    }
  }

 private:
  InstructionSet set_;
  AttentionKernels kernels_;
};

}  // namespace

void add_operators(OperatorList<IndexProblem>& list) {
  for (const InstructionSet& set : instruction_sets()) {
    list.push_back(std::make_unique<IndexOperator>(set));
  }
}

}  // namespace tilewright::cpu
