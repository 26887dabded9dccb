// What the CPU back end adds to the lists of operators: one for each instruction set.
#pragma once

#include <string_view>

#include "core/operator.h"

namespace tilewright::cpu {

template <class Problem>
void add_operators(OperatorList<Problem>& list);

/// The widest that this processor has.
std::string_view instruction_set();

}  // namespace tilewright::cpu
