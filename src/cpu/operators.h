// What the CPU back end adds to the lists of operators: one for each instruction set.
#pragma once

#include <string_view>
#include <vector>

#include "core/operator.h"
#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

struct InstructionSet {
  std::string_view name;
  const Kernels* kernels;
  bool available;
};

/// Widest first.
std::vector<InstructionSet> instruction_sets();

template <class Problem>
void add_operators(OperatorList<Problem>& list);

/// The widest that this processor has.
std::string_view instruction_set();

}  // namespace tilewright::cpu
