// The part of the fused expert layer's launch that can be settled without a GPU.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/host_device.h"
#include "core/operator.h"
#include "ops/gemm/schedule/tiling.h"
#include "ops/moe/problem.h"

namespace tilewright::cuda::fused_moe {

/// A tile has two slabs of weights: gates and their ups, or neighbouring columns of the output.
inline constexpr int kSlabs = 2;
inline constexpr int kSlabColumns = 128;
inline constexpr int kStageRowBytes = 128;
inline constexpr int kSlabBytes = kSlabColumns * kStageRowBytes;
inline constexpr int kRowStep = 16;
inline constexpr int kMaxStages = 6;
inline constexpr int kConsumerThreads = 256;
inline constexpr int kConsumerWarps = kConsumerThreads / 32;
inline constexpr int kThreads = kConsumerThreads + 128;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;

/// fp8 needs registers for a partial as well.
constexpr int most_rows(bool float8) { return float8 ? 128 : 160; }

enum Product : std::uint8_t { kUp, kDown };

/// Shared memory holds the barriers, the stages, their factors if they are fp8, and three tables by
/// expert. A stage holds the slabs, and then the rows.
struct SharedLayout {
  static constexpr int kBarrierBytes = 1024;

  int stages = 0, stage_bytes = 0;
  int factor_bytes = 0;  ///< Of a slab, in a stage.
  int table_size = 0;

  [[nodiscard]] TW_HOST_DEVICE int stage(int slot) const {
    return kBarrierBytes + (slot * stage_bytes);
  }
  [[nodiscard]] TW_HOST_DEVICE int factors(int slot, int slab) const {
    return stage(stages) + (((kSlabs * slot) + slab) * factor_bytes);
  }
  [[nodiscard]] TW_HOST_DEVICE int table(int nth) const {
    return factors(stages, 0) + (4 * nth * table_size);
  }
  [[nodiscard]] TW_HOST_DEVICE int bytes() const { return table(3); }
};

struct Plan {
  gemm_schedule::Tiling tilings[2];  ///< By Product. Their columns are those of its output.
  SharedLayout shared;
  int workers = 0;
  int fetched_bytes = 0;         ///< Of a weight's row, by a miss in L2.
  int run_tokens = 0, runs = 0;  ///< Tokens are sorted and rounded in runs.
};

/// Why the kernel cannot run the layer, or an empty view.
std::string_view refusal(const MoeProblem& problem);
Plan make_plan(const MoeProblem& problem, const Target& target);

}  // namespace tilewright::cuda::fused_moe
