// The cost model. Between its start and its tail, a GEMM takes about as long as the worst of four
// things: one SM's chain of tiles, L2, memory, and the energy that the power limit allows. The
// constants are microseconds, fitted to every operator's time on some 750 problems on an H100.
#include "ops/gemm/hopper/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "core/argument.h"
#include "ops/gemm/hopper/operand.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

/// What depends on the operands' type. A value is one of the output's, over one k-block.
struct Rates {
  double value;       ///< The time of a value on one SM.
  double extra_rows;  ///< Reading b from shared memory costs as much as this many more rows.
  double energy;      ///< Of a value, as the whole card's time at its power limit.
  double k_block;     ///< The least that a k-block takes.
};

constexpr Rates kHalf{.value = 2.19e-5, .extra_rows = 11.1, .energy = 1.04e-7, .k_block = 0.148};
constexpr Rates kNarrow{.value = 1.98e-5, .extra_rows = 29.7, .energy = 1.13e-7, .k_block = 0.336};
constexpr Rates kFloat8{.value = 1.83e-5, .extra_rows = 68.9, .energy = 1.24e-7, .k_block = 0.198};
constexpr Rates kScaledFloat8{
    .value = 2.39e-5, .extra_rows = 7.41, .energy = 1.43e-7, .k_block = 0.195};
constexpr Rates kSmallFloat8{
    .value = 1.95e-5, .extra_rows = 46, .energy = 1.88e-7, .k_block = 0.172};
constexpr Rates kWideFloat8{
    .value = 1.81e-5, .extra_rows = 33.3, .energy = 8.28e-8, .k_block = 0.21};

constexpr double kLoneConsumerRows = 2.3;  ///< Nothing fills its gaps, worth so many rows.
constexpr double kIdleSlab = 0.583;  ///< What a consumer's empty turn costs, of a full one's time.

constexpr double kStart = 0.0377;
constexpr double kLateStart = 0.0766;  ///< If its CTAs do not fit beside those of a like launch.
constexpr double kPairStart = 0.425;
constexpr double kGroupedStart = 2.1;
constexpr double kGroupedTail = 0.898;  ///< In waves: tiles of unequal height end at unequal times.
constexpr double kLatency = 1.33;       ///< From a stage's being empty until it is full again.
constexpr double kPrefetchedLatency = 1.13;
constexpr double kSmallTileEnd = 0.767, kLargeTileEnd = 0.789;
constexpr double kRaggedEnd = 0.0895;  ///< Of a swap-AB tile whose last subtile TMA cannot store.
constexpr double kValueStored = 3.80e-5;
constexpr double kValueScaled = 4.69e-5;         ///< By its row or column, or given a bias.
constexpr double kValueScaledInPairs = 1.18e-5;  ///< By apply_line_scales().
constexpr double kValueDrained = 9.38e-8;  ///< Of the last wave, whose stores all come at once.

// Split-K.
constexpr double kSmallReduction = 0.96, kLargeReduction = 1.54;
constexpr double kSmallPartial = 0.177, kLargePartial = 0.198;
constexpr double kValueReduced = 6.83e-5;
constexpr double kHelperTurn = 0.222;  ///< Owners wait so long for each tile that a helper serves.

constexpr double kByte = 3.38e-7;                 ///< From or to memory.
constexpr double kByteInHalfTheStages = 3.56e-7;  ///< If half the shared memory is left free.
constexpr double kByteInWideTiles = 3.47e-7;      ///< They have only four stages.
constexpr double kByteCopied = 8.00e-7;           ///< Of an operand that TMA cannot read in place.
constexpr double kUnsharedA = 0.2;      ///< The extra cost of an a that several lone SMs read.
constexpr double kUnprefetched = 1.67;  ///< With no early prefetch, memory starts so much later.

// For one row of a stage: 128 bytes.
constexpr double kRowToSm = 0.00116;
constexpr double kRowToPair = 0.00144;
constexpr double kRowGathered = 0.0044;
constexpr double kRowFromL2 = 8.59e-6;
constexpr double kRowEnergy = 6.00e-6;
constexpr double kRowAtStart = 5.92e-5;  ///< The first stage is waited for.
constexpr double kStraddling = 0.232;    ///< The extra cost of a row that lies in two cache lines.
constexpr double kTallRows = 13;    ///< A tall tile reads b twice, for the energy of so many rows.
constexpr double kTallPace = 6.18;  ///< The same, for its time.

/// Limits that lie close together get in each other's way, so this is a little above the greatest.
double soft_maximum(std::initializer_list<double> limits) {
  const auto square = [](double x) { return x * x; };
  double sum = 0;
  for (const double limit : limits) sum += square(square(square(limit)));
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

class Estimate {
 public:
  Estimate(const Plan& plan, const GemmProblem& problem)
      : plan_(plan), shape_(plan.shape), problem_(problem), float8_(is_fp8(problem.a.dtype)) {
    problem.grouped ? guess_groups() : count_tiles();
  }

  [[nodiscard]] double k_block() const {
    const double rows = paced_rows() + rates().extra_rows + (shape_.tall() ? kTallPace : 0) +
                        (shape_.consumers() == 1 ? kLoneConsumerRows : 0);
    const bool streams = plan_.of_a.once || plan_.of_b.once;
    return soft_maximum(
        {rows * shape_.columns * rates().value, rates().k_block,
         (loaded_rows_ + b_rows()) * row_weight() * (paired() ? kRowToPair : kRowToSm),
         problem_.a_rows != nullptr ? loaded_rows_ * kRowGathered : 0,
         (streams ? kPrefetchedLatency : kLatency) / plan_.shared.stages});
  }

  [[nodiscard]] double total(const Target& target) const {
    const double k_blocks = tiles() * shape_.cluster * plan_.tiling.k_blocks;
    const double stage_rows =
        k_blocks * row_weight() * ((loaded_rows_ / shape_.cluster) + b_rows());
    const double charged_rows = rows_ + (shape_.tall() ? kTallRows : 0);
    const double energy =
        (k_blocks * charged_rows * shape_.columns * rates().energy) + (stage_rows * kRowEnergy);
    const int most_workers = target.processors / shape_.cluster;
    const double workers = problem_.grouped ? tiles() : plan_.workers;
    const bool leaves_half = shape_.small() && 2 * plan_.shared.bytes() < target.shared_memory;
    const bool prefetches = plan_.of_a.early_k_blocks + plan_.of_b.early_k_blocks > 0;
    const double byte = shape_.wide() ? kByteInWideTiles
                        : leaves_half ? kByteInHalfTheStages
                                      : kByte;
    const double memory = (bytes() * byte) + (prefetches ? 0 : kUnprefetched);
    const double start = kStart + (leaves_half || 2 * workers <= most_workers ? 0 : kLateStart) +
                         (paired() ? kPairStart : 0) + (problem_.grouped ? kGroupedStart : 0) +
                         ((loaded_rows_ + b_rows()) * kRowAtStart);
    return start + soft_maximum({chain(most_workers), stage_rows * kRowFromL2, memory, energy}) +
           tail();
  }

 private:
  void count_tiles() {
    const int height = plan_.tiling.height(problem_.rows);
    row_tiles_ = 1.0 * problem_.batch * plan_.tiling.row_tiles(problem_.rows);
    matrices_ = problem_.b.batch == 0 ? 1 : problem_.batch;
    rows_ = height;
    loaded_rows_ = min(height, problem_.rows);
  }

  /// The offsets are on the device, so this takes rows to fall into groups at random.
  void guess_groups() {
    const double rows = problem_.rows;
    const double most = shape_.rows;
    matrices_ = -problem_.batch * std::expm1(-rows / problem_.batch);
    row_tiles_ = std::max(matrices_, (rows / most) + (matrices_ / 2));
    const auto padded = [&](double step) {
      return std::clamp((rows / row_tiles_) + (step / 2), step, most);
    };
    rows_ = padded(plan_.tiling.row_step);
    loaded_rows_ = padded(plan_.of_a.box_mn.value());
  }

  [[nodiscard]] const Rates& rates() const {
    if (!float8_) return narrow_gemm::has_narrow_weights(problem_) ? kNarrow : kHalf;
    if (shape_.wide()) return kWideFloat8;
    if (shape_.small()) return kSmallFloat8;
    return has_block_scales(problem_) ? kScaledFloat8 : kFloat8;
  }
  /// b's part of a stage, in rows of 128 bytes.
  [[nodiscard]] double b_rows() const {
    return (plan_.shared.stage_bytes - plan_.shared.a_bytes) / 128.0;
  }
  [[nodiscard]] double row_weight() const {
    return problem_.k % (128 / size_of(problem_.a.dtype)) == 0 ? 1 : 1 + kStraddling;
  }
  [[nodiscard]] bool paired() const { return shape_.cluster > 1; }
  [[nodiscard]] double tiles() const { return row_tiles_ * plan_.tiling.column_tiles; }

  /// Large fp8 tiles give their consumers 64 rows in turn, and gain only in part from an odd
  /// number.
  [[nodiscard]] double paced_rows() const {
    if (!float8_ || shape_.small()) return rows_;
    return std::max(128.0, std::lerp(rows_, std::ceil(rows_ / 128) * 128, kIdleSlab));
  }

  [[nodiscard]] double bytes() const {
    const double rows = 1.0 * problem_.rows * (problem_.grouped ? 1 : problem_.batch);
    const double a_weight = !paired() && plan_.tiling.column_tiles > 1 ? 1 + kUnsharedA : 1;
    return (a_weight * rows * problem_.k * size_of(problem_.a.dtype)) +
           (matrices_ * problem_.columns * narrow_gemm::column_bytes(problem_)) +
           (rows * problem_.out_columns() * size_of(problem_.out.dtype));
  }

  [[nodiscard]] double epilogue() const {
    const double scaled = plan_.has_line_scales ? kValueScaledInPairs : kValueScaled;
    const bool ragged = shape_.swap_ab && static_cast<int>(rows_) % kSubtile != 0;
    return (shape_.small() ? kSmallTileEnd : kLargeTileEnd) + (ragged ? kRaggedEnd : 0) +
           (paced_rows() * shape_.columns * (kValueStored + (plan_.has_broadcasts ? scaled : 0)));
  }

  /// One worker's tiles, up to the end of its last mainloop.
  [[nodiscard]] double chain(double most_workers) const {
    const double mainloop = plan_.tiling.k_blocks * k_block();
    const PersistentOrder& order = plan_.order;
    double waves = ceil_div(order.whole_tiles, plan_.workers);
    if (problem_.grouped) {
      waves = tiles() > 0.9 * most_workers ? (tiles() / most_workers) + kGroupedTail : 1;
    }
    const double full_waves = waves * (mainloop + epilogue());
    if (order.split_tiles == 0) return full_waves - epilogue();
    if (order.helpers == order.partials()) return full_waves + (mainloop / order.splits);
    const int turns = ceil_div(order.partials(), order.helpers);
    return full_waves + (order.owner_k_blocks(plan_.tiling) * k_block()) + (turns * kHelperTurn);
  }

  [[nodiscard]] double tail() const {
    const double partial = (shape_.small() ? kSmallPartial : kLargePartial) +
                           (paced_rows() * shape_.columns * kValueReduced);
    const int others = plan_.order.splits - 1;
    const double reduction =
        (shape_.small() ? kSmallReduction : kLargeReduction) + (others * partial);
    const double last_values = rows_ * shape_.columns * shape_.cluster * plan_.workers;
    return epilogue() + (last_values * kValueDrained) + (others > 0 ? reduction : 0);
  }

  const Plan& plan_;
  const Shape& shape_;
  const GemmProblem& problem_;
  bool float8_;
  double row_tiles_ = 0;
  double matrices_ = 0;                ///< Of b, that are read.
  double rows_ = 0, loaded_rows_ = 0;  ///< In a tile, on average.
};

}  // namespace

double k_block_microseconds(const Plan& plan, const GemmProblem& problem) {
  return Estimate(plan, problem).k_block();
}

double cost(const Plan& plan, const GemmProblem& problem, const Target& target) {
  const auto copied =
      static_cast<double>(Operand::a(problem).copy_bytes() + Operand::b(problem).copy_bytes());
  return (copied * kByteCopied) + Estimate(plan, problem).total(target);
}

}  // namespace tilewright::cuda::hopper_gemm
