// index_top_k through the public C++ API, and the index arithmetic of its GPU kernels.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "ops/index_top_k/portable/plan.h"
#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

using namespace cuda::indexer;
using enum DType;

TEST(IndexTopK, ATieGoesToTheLowerPosition) {
  for (const char* backend : {"cpu", "reference"}) {
    float one = 1;
    std::array keys{2.0F, 1.0F, 2.0F, 3.0F};
    std::array starts{0, 1};
    int visible = 4;
    int page = 0;
    std::array<std::int32_t, 2> positions{};
    index_top_k({.q = TensorView::contiguous(&one, kFloat32, {1, 1, 1}),
                 .k_cache = TensorView::contiguous(keys.data(), kFloat32, {1, 4, 1, 1}),
                 .weights = TensorView::contiguous(&one, kFloat32, {1, 1}),
                 .cu_seqlens_q = TensorView::contiguous(starts.data(), kInt32, {2}),
                 .visible = TensorView::contiguous(&visible, kInt32, {1}),
                 .block_table = TensorView::contiguous(&page, kInt32, {1, 1}),
                 .top_k = 2,
                 .positions = TensorView::contiguous(positions.data(), kInt32, {1, 2})},
                {.backend = backend});
    EXPECT_EQ(positions, (std::array{0, 3}));
  }
}

TEST(SlabPlan, SlabsCoverEveryScoreAndFitTheWorkspace) {
  for (const auto [queries, top_k, keys] : {std::array{1, 8, 0},
                                            {5, 2048, 2048},
                                            {4096, 2048, 32768},
                                            {1000, 2048, 1'000'001},
                                            {3, kMaxTopK, kMaxLength}}) {
    const IndexProblem problem{.queries = queries, .top_k = top_k, .most_keys = keys};
    const SlabPlan plan(problem, /*processors=*/132);
    EXPECT_LE(plan.workspace_bytes(), kMaxIndexWorkspace);
    int next_query = 0;
    int next_key = 0;
    plan.for_each_slab([&](const Slab& slab) {
      EXPECT_EQ(slab.queries.begin, next_query);
      EXPECT_EQ(slab.keys.begin, next_key);
      EXPECT_LE(slab.carried, slab.keys.begin);
      if (plan.needs_scores()) {
        EXPECT_LE(slab.carried + slab.keys.size(), slab.pitch);
        const std::size_t rows = slab.queries.size();
        EXPECT_LE(rows * header_bytes(splits_for(slab, 1, 100'000)), plan.rows_start());
        EXPECT_LE(plan.rows_start() + (sizeof(Candidate) * rows * slab.pitch),
                  plan.workspace_bytes());
      }
      next_key = slab.keys.end == keys ? 0 : slab.keys.end;
      if (next_key == 0) next_query = slab.queries.end;
    });
    EXPECT_EQ(next_query, queries);
  }
}

// Otherwise a sieve could drop a score that beats some of those which it has counted.
TEST(Bins, ABetterScoreNeverHasALowerOne) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<float> scores{-kInfinity, 0, kInfinity};
  std::normal_distribution<float> normal;
  for (int i = 0; i < 5000; ++i) scores.push_back(normal(random) * std::exp2(12 * normal(random)));
  std::ranges::sort(scores);
  for (const float pivot : {-kInfinity, -3.0F, 0.0F, 1e-40F, 3e38F, kNan}) {
    for (const float spread : {0.0F, 1.0F, 3e38F, kNan}) {
      const Bins bins = Bins::around(pivot, spread);
      EXPECT_NE(bins.word, 0);
      EXPECT_TRUE(std::ranges::is_sorted(scores, {}, [&](float score) { return bins.of(score); }));
      EXPECT_EQ(bins.of(-kInfinity), 0);
      EXPECT_EQ(bins.of(-0.0F), bins.of(0.0F));
      EXPECT_EQ(bins.of(-kNan), Bins::kCount - 1);
    }
  }
}

TEST(Bins, TellCloseScoresApartOnBothSidesOfZero) {
  for (const float pivot : {-0.5F, 0.0F, 100.0F}) {
    const Bins bins = Bins::around(pivot, 3);
    EXPECT_LT(bins.of(pivot + 1), bins.of(pivot + 1.2F));
  }
}

TEST(SlabPlan, SharesCoverTheVisibleKeysOnce) {
  const Slab slab{.keys = {1000, 50'000}};
  for (const int visible : {-1, 1000, 1001, 9000, 50'000, 70'000}) {
    for (const int splits : {1, 7, 96}) {
      int next = slab.keys.begin;
      for (int split = 0; split < splits; ++split) {
        const Range share = slab.share(visible, split, splits);
        if (share.size() == 0) continue;
        EXPECT_EQ(std::exchange(next, share.end), share.begin);
      }
      EXPECT_EQ(next, clamp(visible, slab.keys.begin, slab.keys.end));
    }
  }
}

}  // namespace
}  // namespace tilewright
