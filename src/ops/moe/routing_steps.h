// What routed_moe does before its layer: the norm and the routing, as launches of their own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/operator.h"
#include "ops/moe/problem.h"
#include "ops/moe/steps.h"
#include "ops/rms_norm/problem.h"

namespace tilewright {

struct Setting;

/// A layer that is given its choices has neither step.
struct RoutingSteps {
  /// The buffers start at `base`, a multiple of MoeSteps::kAlignment.
  explicit RoutingSteps(const RoutedMoeProblem& problem,
                        std::uintptr_t base = MoeSteps::kAlignment);

  [[nodiscard]] double cost(const Target& target, std::string_view backend = {}) const;
  /// They need no scratch memory.
  void run(const Launch& launch, std::string_view backend = {}) const;

  int gpu;
  RmsNormProblem norm;  ///< Empty if there is none.
  RouteProblem route;
  MoeProblem layer;       ///< It reads what the steps write.
  std::size_t bytes = 0;  ///< Of the buffers: a multiple of the alignment.
};

/// Where a layer's steps are chosen.
Setting setting_of(int gpu, const Target& target, std::string_view backend);

}  // namespace tilewright
