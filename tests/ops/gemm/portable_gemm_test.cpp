// The portable GEMM kernels' index arithmetic, run on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "ops/gemm/portable/layout.h"
#include "ops/gemm/portable/plan.h"

namespace tilewright::cuda::portable_gemm {
namespace {

std::vector<Tile> tiles_of(const Plan& plan) {
  std::vector<Tile> tiles;
  for (std::int64_t cta = 0; cta < plan.ctas(); ++cta) {
    if (const Tile tile = plan.tile(cta); tile.rows != 0) tiles.push_back(tile);
  }
  return tiles;
}

Plan grouped_plan(const std::vector<int>& offsets, int rows, int tile_rows) {
  return {.problem = {.batch = static_cast<int>(offsets.size()),
                      .rows = rows,
                      .columns = 300,
                      .grouped = true,
                      .offsets = {.data = offsets.data(), .row = 1}},
          .tile_rows = tile_rows};
}

TEST(PortablePlan, CoversABatchOnce) {
  const Plan plan{.problem = {.batch = 3, .rows = 100, .columns = 257}, .tile_rows = 16};
  std::multiset<std::array<int, 3>> covered;
  std::multiset<std::array<int, 3>> wanted;
  for (const Tile& tile : tiles_of(plan)) {
    for (int r = 0; r < tile.rows; ++r) covered.insert({tile.batch, tile.row + r, tile.column});
  }
  for (int row = 0; row < 300; ++row) {
    for (const int column : {0, 128, 256}) wanted.insert({row / 100, row % 100, column});
  }
  EXPECT_EQ(covered, wanted);
}

TEST(PortablePlan, SharesOutTheKBlocksOnceAndEvenly) {
  for (int splits = 1; splits <= SplitK::kMostSplits; ++splits) {
    for (const int k_blocks : {0, 16, 17, 223, 1 << 26}) {
      int next = 0;
      for (int split = 0; split < splits; ++split) {
        const Range share = SplitK{.splits = splits}.share(k_blocks, split);
        EXPECT_EQ(share.begin, next);
        EXPECT_LE(share.size(), ceil_div(k_blocks, splits));
        next = share.end;
      }
      EXPECT_EQ(next, k_blocks);
    }
  }
}

TEST(PortablePlan, GivesEachRowItsGroupOnce) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 200; ++trial) {
    const int rows = 1 + static_cast<int>(random() % 400);
    std::vector<int> offsets(1 + (random() % 40));
    for (int& offset : offsets) offset = min(static_cast<int>(random() % 450), rows);
    std::ranges::sort(offsets);
    std::multiset<std::array<int, 3>> covered;
    std::multiset<std::array<int, 3>> wanted;
    for (const Tile& tile : tiles_of(grouped_plan(offsets, rows, 16 << (trial % 4)))) {
      for (int r = 0; r < tile.rows; ++r) covered.insert({tile.batch, tile.row + r, tile.column});
    }
    for (int row = 0; row < rows; ++row) {
      const auto group = static_cast<int>(std::ranges::upper_bound(offsets, row) - offsets.begin());
      for (const int column : {0, 128, 256}) wanted.insert({group, row, column});
    }
    ASSERT_EQ(covered, wanted) << "trial " << trial;
  }
}

TEST(PortablePlan, StaysInsideWhateverTheOffsetsHold) {
  constexpr int kRows = 300;
  constexpr int kLargest = std::numeric_limits<int>::max();
  constexpr std::array kValues{-kLargest, -5, 0, 17, 150, 299, 300, 301, kLargest};
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<int> offsets(1 + (random() % 9));
    for (int& offset : offsets) offset = kValues.at(random() % kValues.size());
    for (const Tile& tile : tiles_of(grouped_plan(offsets, kRows, 16))) {
      ASSERT_TRUE(tile.row >= 0 && tile.rows > 0 && tile.row + tile.rows <= kRows);
      ASSERT_TRUE(tile.batch >= 0 && std::cmp_less_equal(tile.batch, offsets.size()));
    }
  }
}

TEST(PortablePlan, PlacesEachUpHalfATileAfterItsGate) {
  for (const auto layout : {Gate::Layout::kHalves, Gate::Layout::kInterleaved}) {
    const Plan plan{.problem = {.rows = 1, .columns = 2 * 130, .gate = {.layout = layout}},
                    .tile_rows = 16};
    int outputs = 0;
    for (const Tile& tile : tiles_of(plan)) {
      std::map<int, int> column_in;
      for (int tile_column = 0; tile_column < kTileColumns; ++tile_column) {
        const Range columns = plan.columns_from(tile, tile_column);
        if (columns.size() > 0) column_in[plan.place_of(tile_column)] = columns.begin;
      }
      for (int i = 0; i < plan.half() && tile.column + i < 130; ++i, ++outputs) {
        EXPECT_EQ(column_in.at(i), plan.problem.gate_column(tile.column + i));
        EXPECT_EQ(column_in.at(plan.half() + i), plan.problem.up_column(tile.column + i));
      }
    }
    EXPECT_EQ(outputs, 130);
  }
}

/// A byte's column of b (or row of a), and how far along K it lies.
using Origin = std::pair<int, int>;

/// A tile as the copies leave it, and ldmatrix as the PTX manual describes it.
class Panels {
 public:
  Panels(bool k_major, int value_bytes) {
    const int k = kPanelBytes / value_bytes;
    for (int tile_column = 0; tile_column < kTileColumns; ++tile_column) {
      for (int byte = 0; byte < kPanelBytes; ++byte) {
        const int row = k_major ? tile_column : (tile_column / k * k) + (byte / value_bytes);
        const int column = k_major ? byte : (tile_column % k * value_bytes) + (byte % value_bytes);
        bytes_.at(panel_place(row, column / kVectorBytes) + (column % kVectorBytes)) = {tile_column,
                                                                                        byte};
      }
    }
  }

  /// Calls visit(lane, register, byte, origin), and checks that no bank is read twice.
  void load(auto place_of, bool transposed, auto visit) const {
    for (int matrix = 0; matrix < 4; ++matrix) {
      std::set<int> banks;
      for (int row = 0; row < 8; ++row) banks.insert(place_of((8 * matrix) + row) % kPanelBytes);
      EXPECT_EQ(banks.size(), 8U);
      for (int lane = 0; lane < 32; ++lane) {
        for (int byte = 0; byte < 4; ++byte) {
          int row = lane / 4;
          int column = (lane % 4 * 2) + (byte / 2);
          if (transposed) std::swap(row, column);
          visit(lane, matrix, byte,
                bytes_.at(place_of((8 * matrix) + row) + (2 * column) + (byte % 2)));
        }
      }
    }
  }

 private:
  std::vector<Origin> bytes_ = std::vector<Origin>(std::size_t{kTileColumns} * kPanelBytes);
};

/// Along K, the byte that mma.sync expects in a register from either half of a slice.
int k_byte(int slice, int half, int lane, int byte) {
  return (32 * slice) + (16 * half) + (lane % 4 * 4) + byte;
}

TEST(PortableLayout, FeedsEachLaneWhatTheInstructionExpects) {
  const Panels k_major(true, 2);
  const Panels mn_major(false, 2);
  const Panels mn_major_bytes(false, 1);
  for (int first = 0; first < kTileColumns; first += 16) {
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto at = [&](auto place) {
        return [=](int lane) { return place(lane, first, slice); };
      };
      k_major.load(at(a_place), false, [&](int lane, int word, int byte, Origin origin) {
        EXPECT_EQ(origin, Origin(first + fragment_row(lane, word % 2),
                                 k_byte(slice, word / 2, lane, byte)));
      });
      const auto is_b = [&](int lane, int word, int byte, Origin origin) {
        EXPECT_EQ(origin,
                  Origin(first + (word / 2 * 8) + (lane / 4), k_byte(slice, word % 2, lane, byte)));
      };
      k_major.load(at(b_place), false, is_b);
      mn_major.load(at(mn_major_place), true, is_b);
      // An MMA takes every other byte of two words, and its column c is what lanes 4c hold.
      mn_major_bytes.load(
          at(mn_major_byte_place), true, [&](int lane, int word, int byte, Origin origin) {
            const int column = lane / 4;
            const int tile_column = mn_major_byte_column(column / 2, (byte % 2 * 2) + (column % 2));
            EXPECT_EQ(origin, Origin(first + tile_column,
                                     k_byte(slice, word / 2, lane, (word % 2 * 2) + (byte / 2))));
          });
    }
  }
}

}  // namespace
}  // namespace tilewright::cuda::portable_gemm
