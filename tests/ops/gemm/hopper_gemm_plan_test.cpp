// The Hopper product's plans, run on the host: each must meet every block of every tile exactly
// once, and stay within its shared memory and its workspace.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#if TILEWRIGHT_WITH_CUDA
#include "ops/gemm/hopper/operand.h"
#include "ops/gemm/hopper/plan.h"
#include "ops/gemm/hopper/shapes.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

constexpr Target kH100{.sm = 90, .processors = 132, .shared_memory = 227 * 1024};

/// a @ w.T, with no gaps.
GemmProblem linear(int rows, int columns, int depth, DType dtype = DType::kBFloat16) {
  return {.rows = rows,
          .columns = columns,
          .depth = depth,
          .a = {.row = depth, .column = 1, .dtype = dtype},
          .b = {.row = 1, .column = depth, .dtype = dtype},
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
      problem = linear(problem.rows, round_up(problem.columns, 8), problem.depth, problem.a.dtype);
    problem.batch = i % 3 == 0 ? size(3) : 1;
    problem.grouped = grouped;
    if (i % 5 == 0) problem.a = {.row = 1, .column = 4096, .dtype = problem.a.dtype};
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

TEST(HopperGemmPlan, CoversEachRowOfEachColumnOfTilesOverAllOfK) {
  for_random_plans(false, [](const GemmProblem& problem, const Plan& plan, const Target&) {
    const Tiling& tiling = plan.tiling;
    std::vector<int> reached(std::size_t{1} * problem.batch * problem.rows * tiling.column_tiles);
    for (int item = 0; item < plan.order.items(); ++item) {
      const Tile tile = plan.order.at(tiling, problem.rows, item);
      ASSERT_TRUE(tile.rows > 0 && tile.rows <= plan.shape.rows && tile.blocks > 0);
      const int strip = (tile.batch * tiling.column_tiles) + (tile.column / tiling.columns);
      for (int row = tile.row; row < tile.row + tile.rows; ++row) {
        int& block = reached.at((strip * problem.rows) + row);
        ASSERT_TRUE(block == tile.first_block);
        block += tile.blocks;
      }
    }
    EXPECT_EQ(std::ranges::count(reached, tiling.blocks), std::ssize(reached));
    EXPECT_EQ(plan.order.at(tiling, problem.rows, plan.order.items()).rows, 0);
  });
}

TEST(HopperGemmPlan, PutsThePartsOfATileWhereTheHandoverLooksForThem) {
  for_random_plans(false, [](const GemmProblem& problem, const Plan& plan, const Target& target) {
    const DenseOrder& order = plan.order;
    ASSERT_LE(plan.workers * plan.shape.cluster, target.processors);
    for (int item = order.whole; item < order.items(); ++item) {
      const Tile tile = order.at(plan.tiling, problem.rows, item);
      ASSERT_EQ(item % plan.workers / order.split, tile.part);
      ASSERT_GE(plan.part_vectors * 4 * 128 * plan.shape.consumers(),
                tile.rows * plan.shape.columns);
    }
  });
}

TEST(HopperGemmPlan, FitsItsBoxesIntoSharedMemory) {
  for (const bool grouped : {false, true}) {
    for_random_plans(grouped, [](const GemmProblem& problem, const Plan& plan,
                                 const Target& target) {
      const SharedLayout& shared = plan.shared;
      const int box_rows = plan.of_a.box_lines.value();
      ASSERT_TRUE(plan.opening_blocks > 0 && (plan.opening_blocks < shared.stages ||
                                              plan.opening_blocks == plan.tiling.blocks));
      ASSERT_LE(shared.bytes(), target.shared_memory);
      ASSERT_TRUE(shared.stages >= 3 && shared.stages <= kMaxStages);
      ASSERT_EQ(shared.a_bytes % 1024, 0);
      for (const int rows :
           {problem.rows, problem.grouped ? min(problem.rows, plan.shape.rows) : problem.rows}) {
        const Tile tile = plan.tiling.tile(0, 0, rows, 0);
        ASSERT_LE(round_up(tile.rows, box_rows) * 128, shared.a_bytes);
        ASSERT_TRUE(tile.rows <= box_rows || box_rows % 8 == 0);
        ASSERT_LE(box_rows, 256);
        const int strips = min(ceil_div(tile.rows, kStripRows), 4);
        ASSERT_GE(shared.staging_bytes, strips * kStripBytes * (plan.plain ? 1 : 2));
      }
    });
  }
}

/// The lines that a thread block's boxes bring.
int lines_copied(const Boxing& boxing, const Boxes& boxes) {
  int lines = 0;
  for (int offset = boxes.first; offset < boxes.lines; offset += boxes.step) {
    lines += boxes.is_short ? boxing.last_lines : boxing.box_lines.value();
  }
  return lines;
}

// With any other count, a stage's barrier would never open, or open too early.
TEST(HopperGemmPlan, AnnouncesTheLinesThatItsBoxesBring) {
  for_random_plans(false, [](const GemmProblem& problem, const Plan& plan, const Target&) {
    const int columns = plan.shape.columns;
    for (int item = 0; item < plan.order.items(); ++item) {
      const Tile tile = plan.order.at(plan.tiling, problem.rows, item);
      int copied = 0;
      Boxes of_a;
      for (int rank = 0; rank < plan.shape.cluster; ++rank) {
        of_a = plan.of_a.of(tile.row, tile.rows, rank, plan.shape.cluster);
        copied += lines_copied(plan.of_a, of_a);
        const int column = tile.column + (rank * columns);
        const Boxes of_b = plan.of_b.of(column, columns, 0, 1);
        ASSERT_EQ(lines_copied(plan.of_b, of_b), of_b.lines);
        const int real = clamp(problem.columns - column, 0, columns);
        ASSERT_EQ(of_b.lines, Factor::b(problem).transposed() ? columns : real);
      }
      ASSERT_EQ(copied, of_a.lines);
      ASSERT_GE(copied, tile.rows);
      ASSERT_TRUE(Factor::a(problem).transposed() || tile.row + copied <= problem.rows);
    }
  });
}

TEST(HopperGemmPlan, FillsTheCardWithLowerOrNarrowerTiles) {
  EXPECT_EQ(make_plan({.rows = 192}, linear(1536, 1536, 1536), kH100).workers, 132);
  EXPECT_EQ(make_plan({.rows = 320, .cluster = 2}, linear(1216, 4096, 4096), kH100).workers, 64);
  const Shape turned{.rows = 128, .cluster = 2, .turned = true};
  EXPECT_EQ(make_plan(turned, as_computed(turned, linear(256, 6144, 4096)), kH100).workers, 64);
}

TEST(HopperGemmPlan, CopiesOnlyWhatTmaCannotRead) {
  GemmProblem problem = linear(100, 200, 4096);
  EXPECT_EQ(Factor::a(problem).copy_bytes() + Factor::b(problem).copy_bytes(), 0);
  problem.b = {.row = 200, .column = 1, .dtype = DType::kBFloat16};
  EXPECT_TRUE(Factor::b(problem).transposed());
  EXPECT_EQ(Factor::b(problem).copy_bytes(), 0);
  EXPECT_GE(Factor::b(linear(100, 200, 4097)).copy_bytes(), 200 * 4097 * 2);
}

}  // namespace
}  // namespace tilewright::cuda::hopper_gemm
#endif
