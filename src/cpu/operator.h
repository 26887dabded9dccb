// What the CPU's operators share. The number of threads never changes a result's bits.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/operator.h"
#include "cpu/instruction_set.h"

namespace tilewright::cpu {

/// `steps` bounds a problem's arithmetic, in elements. A small one is done before threads would
/// wake.
inline int threads_for(double steps, const Target& target) {
  return steps < 32768 ? 1 : target.processors;
}

/// For operators that differ only in their lanes, a rough rate is enough.
inline double microseconds_for(double steps, const InstructionSet& set, const Target& target) {
  constexpr double kVectorsPerMicrosecond = 4000;
  return steps / (kVectorsPerMicrosecond * set.loops().lanes * target.processors);
}

/// Lists an operator for each instruction set, for an operation that needs no workspace.
template <class Problem>
void add_row_operators(OperatorList<Problem>& list, double (*steps)(const Problem&),
                       void (*compute)(const Problem&, const Kernels&, int threads)) {
  class RowOperator final : public Operator<Problem> {
   public:
    RowOperator(const InstructionSet& set, decltype(steps) count, decltype(compute) work)
        : Operator<Problem>({.name = "cpu." + std::string(set.name),
                             .backend = Backend::kCpu,
                             .features = kAllFeatures}),
          set_(set),
          steps_(count),
          compute_(work) {}

    [[nodiscard]] std::string_view refusal(const Problem& /*problem*/,
                                           const Target& /*target*/) const override {
      return set_.refusal();
    }
    [[nodiscard]] double cost(const Problem& problem, const Target& target) const override {
      return microseconds_for(steps_(problem), set_, target);
    }
    void run(const Problem& problem, const Launch& launch) const override {
      compute_(problem, set_.loops(), threads_for(steps_(problem), launch.target));
    }

   private:
    InstructionSet set_;
    decltype(steps) steps_;
    decltype(compute) compute_;
  };
  for (const InstructionSet& set : instruction_sets()) {
    list.push_back(std::make_unique<RowOperator>(set, steps, compute));
  }
}

}  // namespace tilewright::cpu
