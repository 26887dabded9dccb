// The vector instructions that the CPU back end is built for, and which of them this processor has.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

struct InstructionSet {
  Isa isa;
  std::string_view name;
  bool available;

  [[nodiscard]] std::string_view refusal() const {
    return available ? "" : "this processor lacks the instruction set";
  }

  template <class Loops = Kernels>
  [[nodiscard]] const Loops& loops() const {
    // NOLINTBEGIN(clang-diagnostic-undefined-var-template): each simd.cpp defines its own.
#ifdef __x86_64__
    if (isa == Isa::kAvx512) return Compiled<Loops, Isa::kAvx512>::kLoops;
    if (isa == Isa::kAvx2) return Compiled<Loops, Isa::kAvx2>::kLoops;
#endif
    return Compiled<Loops, Isa::kBaseline>::kLoops;
    // NOLINTEND(clang-diagnostic-undefined-var-template)
  }

  template <class Loops>
  [[nodiscard]] KernelsWith<Loops> kernels_with() const {
    return {loops(), loops<Loops>()};
  }
};

/// Widest first.
std::vector<InstructionSet> instruction_sets();

/// The widest that this processor has.
std::string_view instruction_set();

}  // namespace tilewright::cpu
