#include "cpu/operators.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "ops/attention/cpu/tile.h"
#include "cpu/run.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // F16C is older than AVX2, and every processor with the one has the other.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  sets.push_back({.name = "avx512", .kernels = &kAvx512Kernels, .available = avx2 && avx512});
  sets.push_back({.name = "avx2", .kernels = &kAvx2Kernels, .available = avx2});
#endif
  sets.push_back({.name = "baseline", .kernels = &kBaselineKernels, .available = true});
  return sets;
}

namespace {

template <class Problem>
class CpuOperator final : public Operator<Problem> {
 public:
  explicit CpuOperator(const InstructionSet& set)
      : Operator<Problem>({.name = "cpu." + std::string(set.name),
                           .backend = Backend::kCpu,
                           .tile_rows = kAttention ? kMaxTileRows : 0,
                           .tile_columns = kAttention ? kBlockKeys : 0}),
        set_(set) {}

  [[nodiscard]] std::string_view refusal(const Problem& /*problem*/,
                                         const Target& /*target*/) const override {
    return set_.refusal();
  }

  /// These operators differ only in their lanes, so a rough rate is enough.
  [[nodiscard]] double cost(const Problem& problem, const Target& target) const override {
    constexpr double kVectorsPerMicrosecond = 4000;
    return steps(problem) / (kVectorsPerMicrosecond * set_.kernels->lanes * target.processors);
  }

  [[nodiscard]] std::size_t workspace_size(const Problem& problem,
                                           const Target& target) const override {
    if constexpr (kAttention) return attention_workspace_size(problem, target);
    return 0;
  }

  void run(const Problem& problem, const Launch& launch) const override {
    cpu::run(problem, *set_.kernels, launch);
  }

 private:
  static constexpr bool kAttention = std::is_same_v<Problem, AttentionProblem>;

  InstructionSet set_;
};

}  // namespace

template <class Problem>
void add_operators(OperatorList<Problem>& list) {
  for (const InstructionSet& set : instruction_sets())
    list.push_back(std::make_unique<CpuOperator<Problem>>(set));
}

template void add_operators(OperatorList<AttentionProblem>&);
template void add_operators(OperatorList<CacheWriteProblem>&);
template void add_operators(OperatorList<MergeProblem>&);
template void add_operators(OperatorList<QuantizeProblem>&);
template void add_operators(OperatorList<GatherProblem>&);
template void add_operators(OperatorList<CombineProblem>&);

std::string_view instruction_set() {
  const std::vector<InstructionSet> sets = instruction_sets();
  return std::ranges::find_if(sets, &InstructionSet::available)->name;
}

}  // namespace tilewright::cpu
