// What the CPU back end adds to the lists of operators: one for each instruction set, and in
// products one for each size of tile too.
#pragma once

#include <string_view>
#include <vector>

#include "ops/gemm/problem.h"
#include "core/operator.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

struct InstructionSet {
  std::string_view name;
  const Kernels* kernels;
  bool available;

  [[nodiscard]] std::string_view refusal() const {
    return available ? "" : "this processor lacks the instruction set";
  }
};

/// Widest first.
std::vector<InstructionSet> instruction_sets();

template <class Problem>
void add_operators(OperatorList<Problem>& list);
void add_operators(OperatorList<GemmProblem>& list);

/// The widest that this processor has.
std::string_view instruction_set();

}  // namespace tilewright::cpu
