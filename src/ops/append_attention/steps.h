// append_attention as an append step and then paged attention, with the memory between them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/operator.h"
#include "ops/append_attention/append.h"
#include "ops/append_attention/problem.h"

namespace tilewright {

struct AppendSteps {
  static constexpr std::size_t kAlignment = 256;

  /// The buffers start at `base`, where nothing is read or written. Operators may look at
  /// alignment, so the default stands in for a workspace while one is being chosen.
  AppendSteps(const AppendAttentionProblem& problem, const Target& target,
              std::uintptr_t base = kAlignment);

  AppendProblem append;
  AttentionProblem attention;
  std::size_t bytes = 0;  ///< Of the buffers: a multiple of kAlignment.
};

}  // namespace tilewright
