// The activations' names, as Python spells them.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "core/reject.h"
#include "tilewright/gemm.h"

namespace tilewright {

/// By Activation.
inline constexpr std::array<std::string_view, 5> kActivationNames{"none", "relu", "gelu",
                                                                  "gelu_tanh", "silu"};

/// A cast can make any number into an Activation.
inline Activation known_activation(Activation activation) {
  if (static_cast<std::size_t>(activation) >= kActivationNames.size()) {
    reject("activation is ", static_cast<int>(activation), ", but must be one of the enumerators");
  }
  return activation;
}

inline std::span<const std::string_view> names_of(Activation /*any*/) { return kActivationNames; }

inline std::string_view name_of(Activation activation) {
  return kActivationNames.at(static_cast<std::size_t>(activation));
}

}  // namespace tilewright
