// The Hopper GEMM's plans, run on the host: each must meet every k-block of every tile exactly
// once, and stay within its shared memory and its workspace.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#if TILEWRIGHT_WITH_HOPPER
#include "ops/gemm/hopper/operand.h"
#include "ops/gemm/hopper/plan.h"
#include "ops/gemm/hopper/shapes.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

constexpr Target kH100{.sm = 90, .processors = 132, .shared_memory = 227 * 1024};

/// a @ w.T, with no gaps.
GemmProblem linear(int rows, int columns, int k, DType dtype = DType::kBFloat16) {
  return {.rows = rows,
          .columns = columns,
          .k = k,
          .a = {.row = k, .column = 1, .dtype = dtype},
          .b = {.row = 1, .column = k, .dtype = dtype},
          .out = {.row = columns, .column = 1, .dtype = DType::kBFloat16}};
}

template <class Check>
void for_random_plans(bool grouped, Check check) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto size = [&](int bits) {
    return 1 + static_cast<int>(random() % (2U << (random() % bits)));
  };
  int checked = 0;
  for (int i = 0; i < 150; ++i) {
    GemmProblem problem =
        linear(size(12), size(13), size(14), i % 2 == 0 ? DType::kBFloat16 : DType::kFloat8E4M3);
    if (i % 7 < 3)
      problem = linear(problem.rows, round_up(problem.columns, 8), problem.k, problem.a.dtype);
    problem.batch = i % 3 == 0 ? size(3) : 1;
    problem.grouped = grouped;
    if (i % 5 == 0) problem.a = {.row = 1, .column = 4096, .dtype = problem.a.dtype};
    static const float kScale = 1;
    if (i % 4 == 1) problem.a_scale = {.data = &kScale, .mn = 1, .k = 1};  // For wide tiles.
    Target target = kH100;
    if (i % 4 == 0) target.processors = size(7);
    for (const Shape& shape : shapes()) {
      if (!refusal(shape, problem, target).empty()) continue;
      SCOPED_TRACE(testing::Message() << "problem " << i << ", rows " << shape.rows);
      const GemmProblem computed = as_computed(shape, problem);
      check(computed, make_plan(shape, computed, target), target);
      if (testing::Test::HasFailure()) return;
      ++checked;
    }
  }
  EXPECT_GT(checked, 1000);
}

struct Item {
  int worker;
  Tile tile;
};

/// All that the workers do, with a tile's splits in the order of K.
std::vector<Item> items_of(const Plan& plan, const GemmProblem& problem) {
  std::vector<Item> items;
  for (int worker = 0; worker < plan.workers; ++worker) {
    for (int item = worker;; item += plan.workers) {
      const Tile tile = plan.order.at(plan.tiling, problem.rows, item);
      if (tile.rows == 0) break;
      items.push_back({worker, tile});
    }
  }
  std::ranges::stable_sort(items, {}, [](const Item& item) { return item.tile.first_k_block; });
  return items;
}

TEST(HopperGemmPlan, CoversEachRowOfEachColumnOfTilesOverAllOfK) {
  for_random_plans(false, [](const GemmProblem& problem, const Plan& plan, const Target&) {
    const Tiling& tiling = plan.tiling;
    std::vector<int> reached(std::size_t{1} * problem.batch * problem.rows * tiling.column_tiles);
    for (const auto& [worker, tile] : items_of(plan, problem)) {
      ASSERT_TRUE(tile.rows > 0 && tile.rows <= plan.shape.rows && tile.k_blocks > 0);
      const int tile_column = (tile.batch * tiling.column_tiles) + (tile.column / tiling.columns);
      for (int row = tile.row; row < tile.row + tile.rows; ++row) {
        int& k_block = reached.at((tile_column * problem.rows) + row);
        ASSERT_TRUE(k_block == tile.first_k_block);
        k_block += tile.k_blocks;
      }
    }
    EXPECT_EQ(std::ranges::count(reached, tiling.k_blocks), std::ssize(reached));
  });
}

TEST(HopperGemmPlan, PutsTheSplitsOfATileWhereTheReductionLooksForThem) {
  for_random_plans(false, [](const GemmProblem& problem, const Plan& plan, const Target& target) {
    const PersistentOrder& order = plan.order;
    ASSERT_LE(plan.workers * plan.shape.cluster, target.processors);
    std::vector<Item> stored(order.partials());
    for (const auto& [worker, tile] : items_of(plan, problem)) {
      if (tile.split == Split::kNone) continue;
      if (tile.split == Split::kStores) {
        ASSERT_EQ(std::exchange(stored.at(tile.partial), {worker, tile}).tile.rows, 0);
        continue;
      }
      for (int split = 0; split + 1 < order.splits; ++split) {
        const auto& [helper, part] = stored.at(tile.partial + (split * order.split_tiles));
        ASSERT_TRUE(part.batch == tile.batch && part.row == tile.row && part.rows == tile.rows &&
                    part.column == tile.column);
        ASSERT_LT(helper, worker);  // Or it might never start.
      }
      ASSERT_GE(plan.partial_vectors * 4 * 128 * plan.shape.consumers(),
                tile.rows * plan.shape.columns);
    }
  });
}

TEST(HopperGemmPlan, FitsItsBoxesIntoSharedMemory) {
  for (const bool grouped : {false, true}) {
    for_random_plans(grouped, [](const GemmProblem& problem, const Plan& plan,
                                 const Target& target) {
      const SharedLayout& shared = plan.shared;
      const int box_rows = plan.of_a.box_mn.value();
      ASSERT_TRUE(plan.opening_k_blocks > 0 && (plan.opening_k_blocks < shared.stages ||
                                                plan.opening_k_blocks == plan.tiling.k_blocks));
      ASSERT_LE(shared.bytes(), target.shared_memory);
      ASSERT_TRUE(shared.stages >= 3 && shared.stages <= kMaxStages);
      ASSERT_EQ(shared.a_bytes % 1024, 0);
      for (const int rows :
           {problem.rows, problem.grouped ? min(problem.rows, plan.shape.rows) : problem.rows}) {
        const Tile tile = plan.tiling.tile(0, 0, rows, 0);
        ASSERT_LE(round_up(tile.rows, box_rows) * 128, shared.a_bytes);
        ASSERT_TRUE(tile.rows <= box_rows || box_rows % 8 == 0);
        ASSERT_LE(box_rows, 256);
        const int warps = min(ceil_div(tile.rows, kWarpRows), 4);
        ASSERT_GE(shared.staging_bytes, warps * kWarpRowsBytes * (plan.tma_store ? 1 : 2));
      }
    });
  }
}

/// The rows of a stage that a CTA's boxes bring.
int rows_copied(const Boxing& boxing, const Boxes& boxes) {
  int extent = 0;
  for (int offset = boxes.first; offset < boxes.extent; offset += boxes.step) {
    extent += boxes.is_short ? boxing.last_mn : boxing.box_mn.value();
  }
  return extent;
}

// With any other count, a stage's barrier would never open, or open too early.
TEST(HopperGemmPlan, AnnouncesTheRowsThatItsBoxesBring) {
  for_random_plans(false, [](const GemmProblem& problem, const Plan& plan, const Target&) {
    const int columns = plan.shape.columns;
    for (const auto& [worker, tile] : items_of(plan, problem)) {
      int copied = 0;
      Boxes of_a;
      for (int rank = 0; rank < plan.shape.cluster; ++rank) {
        of_a = plan.of_a.of(tile.row, tile.rows, rank, plan.shape.cluster);
        copied += rows_copied(plan.of_a, of_a);
        const int column = tile.column + (rank * columns);
        const Boxes of_b = plan.of_b.of(column, columns, 0, 1);
        ASSERT_EQ(rows_copied(plan.of_b, of_b), of_b.extent);
        const int real = clamp(problem.columns - column, 0, columns);
        ASSERT_EQ(of_b.extent, Operand::b(problem).mn_major() ? columns : real);
      }
      ASSERT_EQ(copied, of_a.extent);
      ASSERT_GE(copied, tile.rows);
      ASSERT_TRUE(Operand::a(problem).mn_major() || tile.row + copied <= problem.rows);
    }
  });
}

TEST(HopperGemmPlan, FillsTheCardWithLowerOrNarrowerTiles) {
  EXPECT_EQ(make_plan({.rows = 192}, linear(1536, 1536, 1536), kH100).workers, 132);
  EXPECT_EQ(make_plan({.rows = 320, .cluster = 2}, linear(1216, 4096, 4096), kH100).workers, 64);
  const Shape swap_ab{.rows = 128, .cluster = 2, .swap_ab = true};
  EXPECT_EQ(make_plan(swap_ab, as_computed(swap_ab, linear(256, 6144, 4096)), kH100).workers, 64);
}

TEST(HopperGemmPlan, LetsIdleWorkersHelpSeveralTilesInTurn) {
  const Plan plan = make_plan({.rows = 128, .splits = 2}, linear(256, 6144, 4096), kH100);
  EXPECT_EQ(plan.order.split_tiles, 96);
  EXPECT_EQ(plan.order.helpers, 32);
  EXPECT_LT(plan.order.owner_k_blocks(plan.tiling), 0.85 * plan.tiling.k_blocks);
}

TEST(HopperGemmPlan, CopiesOnlyWhatTmaCannotRead) {
  GemmProblem problem = linear(100, 200, 4096);
  EXPECT_EQ(Operand::a(problem).copy_bytes() + Operand::b(problem).copy_bytes(), 0);
  problem.b = {.row = 200, .column = 1, .dtype = DType::kBFloat16};
  EXPECT_TRUE(Operand::b(problem).mn_major());
  EXPECT_EQ(Operand::b(problem).copy_bytes(), 0);
  problem.gate.layout = Gate::Layout::kHalves;
  EXPECT_GT(Operand::b(problem).copy_bytes(), 0);  // Its ups start inside a vector.
  problem.columns = 192;
  EXPECT_EQ(Operand::b(problem).copy_bytes(), 0);
  EXPECT_GE(Operand::b(linear(100, 200, 4097)).copy_bytes(), 200 * 4097 * 2);
}

}  // namespace
}  // namespace tilewright::cuda::hopper_gemm
#endif
