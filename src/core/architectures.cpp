#include "core/architectures.h"

namespace tilewright {

int Architectures::machine_code_for(int sm) const {
  constexpr int kThor = 101;  // As CUDA 12 numbers it. It is no B200, and CUDA 13 calls it 110.
  int found = 0;
  for (const int built : machine_code) {
    // Machine code also runs on later cards of the same major version.
    if (built == sm || (built / 10 == sm / 10 && built < sm && sm != kThor)) found = built;
  }
  return found;
}

bool Architectures::needs_ptx(int sm) const {
  return ptx != 0 && ptx <= sm && machine_code_for(sm) == 0;
}

const Architectures& built_architectures() {
  // Never freed, as a call on another thread may outlive the statics.
  static const auto* const kBuilt =
      new Architectures{.machine_code = {TILEWRIGHT_MACHINE_CODE}, .ptx = TILEWRIGHT_PTX};
  return *kBuilt;
}

std::string missing_code(int sm) {
  constexpr int kOldest = 80;
  const std::string number = std::to_string(sm);
  if (sm < kOldest) return "the GPU is sm_" + number + ", but tilewright needs sm_80 or later";
  return "this build of tilewright has no code for sm_" + number +
         "; install it again with TILEWRIGHT_CUDA_ARCHITECTURES=" + number;
}

}  // namespace tilewright
