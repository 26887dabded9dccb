// Which GPUs a build has code for. cmake/Architectures.cmake decides that.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/operator.h"

namespace tilewright {

/// A back end whose kernels use what only one architecture has, such as sm_90a.
struct Generation {
  Backend backend;
  int sm;
  bool is_built;
  const char* refusal;  ///< For any other target.
};

inline constexpr std::array<Generation, 2> kGenerations{{
    {.backend = Backend::kHopper,
     .sm = 90,
     .is_built = TILEWRIGHT_WITH_HOPPER != 0,
     .refusal = "needs a Hopper GPU, which is the target \"90a\""},
    {.backend = Backend::kBlackwell,
     .sm = 100,
     .is_built = TILEWRIGHT_WITH_BLACKWELL != 0,
     .refusal = "needs a B200 or its kin, which is the target \"100a\""},
}};

/// What the portable kernels are compiled to.
struct Architectures {
  std::vector<int> machine_code;  ///< Rising, such as 80 and 90.
  int ptx = 0;                    ///< 0 for none.

  /// The architecture whose machine code a card would run, or 0 if there is none.
  [[nodiscard]] int machine_code_for(int sm) const;

  /// Whether the driver would have to compile the PTX for a card.
  [[nodiscard]] bool needs_ptx(int sm) const;

  [[nodiscard]] bool serves(int sm) const { return machine_code_for(sm) != 0 || needs_ptx(sm); }
};

const Architectures& built_architectures();

/// Says that this build has no code for a card, and what to do about it.
std::string missing_code(int sm);

}  // namespace tilewright
