// Which rows a GPU gives up when boundaries are wrong.
#include "core/boundaries.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "ops/attention/portable/plan.h"

namespace tilewright {
namespace {

using Values = std::vector<std::int64_t>;

Boundaries boundaries_of(const Values& values, int rows) {
  return {{.data = values.data(), .row = 1, .wide = true}, static_cast<int>(values.size()), rows};
}

Damage damage_of(const auto& boundaries) {
  const Damage found = boundaries.inspect(0, 2) | boundaries.inspect(1, 2);
  return found.exists() ? boundaries.spread(found) : found;
}

std::pair<int, int> poisoned_rows(const Values& values, int rows) {
  const Boundaries boundaries = boundaries_of(values, rows);
  const Damage damage = damage_of(boundaries);
  if (!damage.exists()) return {};
  const Range range = boundaries.rows_of(damage.first, damage);
  return {range.begin, range.end};
}

Values rising(std::mt19937& random, int rows) {
  Values values(2 + (random() % 12));
  for (std::int64_t& value : values) value = static_cast<std::int64_t>(random() % (rows + 1));
  std::ranges::sort(values);
  return values;
}

std::int64_t any_value(std::mt19937& random, int rows) {
  const auto value = static_cast<std::int64_t>(random() % (2 * rows + 1)) - (rows / 2);
  return random() % 8 == 0 ? value + (std::int64_t{1} << 32) : value;
}

TEST(Boundaries, OnlyTheRowsAroundAWrongOneAreLost) {
  EXPECT_EQ(poisoned_rows({0, 2, 2, 6, 8}, 9), std::pair(0, 0));
  EXPECT_EQ(poisoned_rows({0, 2, 17, 6, 8}, 9), std::pair(2, 6));
  EXPECT_EQ(poisoned_rows({0, 2, 4, 3, 8, 9}, 9), std::pair(2, 8));
  EXPECT_EQ(poisoned_rows({-1, 2, 4}, 9), std::pair(0, 2));
  EXPECT_EQ(poisoned_rows({0, 2, 10}, 9), std::pair(2, 9));
  EXPECT_EQ(poisoned_rows({0, 4, 6, 8, 0, 2, 4}, 9), std::pair(0, 9));
  EXPECT_EQ(poisoned_rows({0, -1, 4, 6, 17, 8}, 9), std::pair(0, 9));
}

TEST(Boundaries, ASegmentThatIsKeptIsRight) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 2000; ++trial) {
    constexpr int kRows = 50;
    const Values right = rising(random, kRows);
    Values values = right;
    values[random() % values.size()] = any_value(random, kRows);
    const Boundaries boundaries = boundaries_of(values, kRows);
    const Damage damage = damage_of(boundaries);
    const bool looks_right =
        std::ranges::is_sorted(values) && values.front() >= 0 && values.back() <= kRows;
    ASSERT_NE(damage.exists(), looks_right) << "trial " << trial;
    for (int segment = 0; !looks_right && segment <= boundaries.count; ++segment) {
      if (damage.touches(segment)) continue;
      const Range kept = boundaries.rows_of(segment, damage);
      const Range wanted = boundaries_of(right, kRows).rows_of(segment);
      ASSERT_EQ(std::pair(kept.begin, kept.end), std::pair(wanted.begin, wanted.end));
    }
  }
}

TEST(Boundaries, PortableAttentionWritesEveryRowOnceWhateverTheyHold) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    constexpr int kRows = 90;
    Values queries = rising(random, kRows);
    Values keys = queries;
    for (Values* values : {&queries, &keys, &queries}) {
      if (random() % 2 == 0) (*values)[random() % values->size()] = any_value(random, kRows);
    }
    const AttentionProblem problem{.layout = KvLayout::kPacked,
                                   .batch = static_cast<int>(queries.size()) - 1,
                                   .heads = 1,
                                   .kv_heads = 1,
                                   .dim = 8,
                                   .value_dim = 8,
                                   .q_rows = kRows,
                                   .kv_rows = kRows,
                                   .cu_seqlens_q = boundaries_of(queries, kRows).values,
                                   .cu_seqlens_k = boundaries_of(keys, kRows).values};
    const auto plan = cuda::portable::make_plan(problem, /*tile_rows=*/16, /*slice_columns=*/8);
    std::vector<int> writes(kRows);
    for (std::int64_t cta = 0; cta < plan.ctas(); ++cta) {
      const auto tile = plan.tile(cta, damage_of(problem));
      for (int row = 0; row < tile.rows; ++row) {
        ++writes.at(tile.span.q_start + plan.row(tile, row).query);
      }
      ASSERT_TRUE(tile.is_padding() || problem.is_as_stored(tile.request, tile.span));
    }
    ASSERT_EQ(writes, std::vector<int>(kRows, 1)) << "trial " << trial;
  }
}

TEST(Boundaries, ARequestWiderThanTheTreeMaskIsPoisoned) {
  const Values queries{1, 5, 10, 10, 13};
  const Values lengths{9, 9, 9, 9};
  const AttentionProblem problem{.layout = KvLayout::kPaged,
                                 .batch = 4,
                                 .q_rows = 20,
                                 .kv_rows = 16,
                                 .tree_width = 4,
                                 .cu_seqlens_q = boundaries_of(queries, 20).values,
                                 .kv_lens = boundaries_of(lengths, 20).values};
  for (int segment = 0; segment <= problem.batch + 1; ++segment) {
    EXPECT_EQ(problem.is_poisoned(segment, {}), segment == 2) << segment;
  }
  for (int index = 0; index < problem.batch; ++index) {
    EXPECT_EQ(problem.is_as_stored(index, problem.request(index)), index != 1) << index;
  }
}

}  // namespace
}  // namespace tilewright
