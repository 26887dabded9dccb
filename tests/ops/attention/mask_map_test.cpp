// The walk over a masked tile's KV blocks, run on the host.
#include "ops/attention/schedule/mask_map.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

namespace tilewright::cuda::schedule {
namespace {

Tile tile_over(Range keys, int block_keys) {
  return {.keys = keys, .first_key = keys.begin, .kv_blocks = ceil_div(keys.size(), block_keys)};
}

/// The first keys of the KV blocks that a consumer takes.
std::vector<int> walk(const MaskMap& map, const Tile& tile, int block_keys) {
  std::vector<int> visited;
  int key = tile.first_key + map.skipped_keys() + (tile.kv_blocks * block_keys);
  for (int block = 0; block < tile.kv_blocks; ++block) {
    key = map.at_or_below(key - block_keys);
    visited.push_back(key);
  }
  return visited;
}

TEST(MaskMap, SkipsWhatIsHiddenBetweenTheEnds) {
  Tile tile = tile_over({0, 1000}, 64);
  const MaskMap map({.seen = 0b10001001, .touched = 0b11110110}, stretch_shift(1000), 64, tile);
  EXPECT_EQ(walk(map, tile, 64), (std::vector{960, 896, 448, 384, 64, 0}));
  EXPECT_TRUE(map.touches(960));
  EXPECT_FALSE(map.touches(448));
}

TEST(MaskMap, VisitsEverySeenKeyAndReadsEveryTouchedOne) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    const int keys = trial % 5 == 0 ? 8192 : 1 + below(40000);
    const int block_keys = 64 << below(2);
    const int shift = stretch_shift(keys);
    const auto sparse_bits = [&] {
      const std::uint64_t half = random();
      return half & random();
    };
    const Stretches rows{.seen = sparse_bits(), .touched = sparse_bits()};
    const int begin = below(keys) / 2 & (trial % 2 == 0 ? -128 : -1);
    Tile tile = tile_over({begin, keys}, block_keys);
    const MaskMap map(rows, shift, block_keys, tile);
    const std::vector<int> visited = walk(map, tile, block_keys);
    ASSERT_EQ(visited.back(), begin);
    ASSERT_LT(visited.front(), keys);
    for (int first = begin; first < keys; first += block_keys) {
      const int last = min(first + block_keys, keys) - 1;
      const std::uint64_t own = (1ULL << (first >> shift)) | (1ULL << (last >> shift));
      ASSERT_TRUE((rows.seen & own) == 0 || std::ranges::count(visited, first) == 1) << trial;
      ASSERT_TRUE((rows.touched & own) == 0 || map.touches(first)) << trial;
    }
  }
}

}  // namespace
}  // namespace tilewright::cuda::schedule
