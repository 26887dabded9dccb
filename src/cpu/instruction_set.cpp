#include "cpu/instruction_set.h"

#include <algorithm>

namespace tilewright::cpu {

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // F16C is older than AVX2, and every processor with the one has the other.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  sets.push_back({.isa = Isa::kAvx512, .name = "avx512", .available = avx2 && avx512});
  sets.push_back({.isa = Isa::kAvx2, .name = "avx2", .available = avx2});
#endif
  sets.push_back({.isa = Isa::kBaseline, .name = "baseline", .available = true});
  return sets;
}

std::string_view instruction_set() {
  const std::vector<InstructionSet> sets = instruction_sets();
  return std::ranges::find_if(sets, &InstructionSet::available)->name;
}

}  // namespace tilewright::cpu
