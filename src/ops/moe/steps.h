// The expert layer as a chain of smaller problems, and the memory that passes between them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/moe/problem.h"

namespace tilewright {

/// Gather, up, down and combine, with every buffer in its place.
struct MoeSteps : MoeProblem {
  static constexpr std::size_t kAlignment = 256;

  /// Whether the first GEMM reads sorted copies of the tokens, or finds each where it lies.
  enum class Tokens : std::uint8_t { kCopied, kInPlace };

  /// The buffers start at `base`, a multiple of kAlignment. Nothing is read or written there.
  MoeSteps(const MoeProblem& problem, std::uintptr_t base, Tokens where = Tokens::kCopied);

  std::size_t bytes = 0;  ///< Of all the buffers: a multiple of kAlignment.
};

}  // namespace tilewright
