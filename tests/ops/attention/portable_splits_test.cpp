// The portable kernels' split-KV, as far as it is arithmetic.
#include <gtest/gtest.h>

#include "ops/attention/portable/plan.h"

namespace tilewright::cuda::portable {
namespace {

TEST(PortableSplits, ShareOutTheKeysInWholeSteps) {
  constexpr int kStep = 64;
  for (const int count : {2, 7, Splits::kMost}) {
    for (const Range needed :
         {Range{0, 1}, Range{63, 700}, Range{1000, 131'073}, Range{5, kMaxLength}}) {
      int reached = needed.begin;
      for (int split = 0; split < count; ++split) {
        const Range own = Splits{.count = count}.keys_of(split, needed, kStep);
        EXPECT_EQ(own.begin, reached);
        EXPECT_TRUE(own.end == needed.end || own.end % kStep == 0);
        reached = own.end;
      }
      EXPECT_EQ(reached, needed.end);
    }
  }
}

TEST(PortableSplits, FillTheGpuUnlessTheBitsMustStay) {
  AttentionProblem problem{.batch = 1,
                           .heads = 32,
                           .kv_heads = 8,
                           .dim = 128,
                           .value_dim = 128,
                           .q_rows = 1,
                           .kv_rows = 32'768};
  const auto count = [&] { return plan_splits(make_plan(problem, 64, 128), 400).count; };
  EXPECT_EQ(count(), 50);
  problem.batch = 64;
  EXPECT_EQ(count(), 1);
  problem.batch = 1;
  problem.band.left = problem.band.right = 100;
  EXPECT_EQ(count(), 1);
  problem.band = {};
  problem.batch_invariant = true;
  EXPECT_EQ(count(), 1);
}

}  // namespace
}  // namespace tilewright::cuda::portable
