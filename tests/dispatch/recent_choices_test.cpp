// A remembered choice is reused for the same problem elsewhere in memory, and for no other.
#include "ops/attention/op.h"
#include "ops/gemm/op.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <thread>

#include "dispatch/dispatch.h"
#include "ops/all.h"

namespace tilewright {
namespace {

constexpr Target kTarget{.sm = 90, .processors = 132};

void* at(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

AttentionProblem problem_at(std::uintptr_t base) {
  return {.batch = 2,
          .q = {.data = at(base)},
          .k = {.data = at(base + 0x1000)},
          .v = {.data = at(base + 0x2000)}};
}

/// Whether a choice that was made for one plain problem would serve this one.
bool shares_choice(const AttentionProblem& problem, const Target& target = kTarget) {
  recent_choice(problem_at(0x10000), kTarget) =
      operators_on<AttentionProblem>(Device::Kind::kCpu).front().get();
  return recent_choice(problem, target) != nullptr;
}

#if __has_builtin(__builtin_clear_padding)
TEST(RecentChoices, ServeTheSameProblemAtOtherAddresses) {
  EXPECT_TRUE(shares_choice(problem_at(0x50000)));
}
#endif

TEST(RecentChoices, TellApartAllThatAnOperatorMayAsk) {
  const auto changed = [](auto change) {
    AttentionProblem problem = problem_at(0x10000);
    change(problem);
    return problem;
  };
  EXPECT_FALSE(shares_choice(problem_at(0x10008)));
  EXPECT_FALSE(shares_choice(changed([](auto& problem) { problem.v.data = problem.k.data; })));
  EXPECT_FALSE(shares_choice(changed([](auto& problem) { problem.mask.data = at(0x90000); })));
  EXPECT_FALSE(shares_choice(changed([](auto& problem) { problem.batch_invariant = true; })));
  EXPECT_FALSE(shares_choice(problem_at(0x10000), {.sm = 80, .processors = 132}));
}

TEST(RecentChoices, HoldTheProductsOfALayerAndTellThemApart) {
  const auto product = [](int columns, std::uintptr_t b) {
    return GemmProblem{.rows = 1, .columns = columns, .k = 64, .b = {.data = at(b)}};
  };
  const auto* choice = operators_on<GemmProblem>(Device::Kind::kCpu).front().get();
  for (int columns = 1; columns <= 10; ++columns)
    recent_choice(product(columns, 0x10000), kTarget) = choice;
#if __has_builtin(__builtin_clear_padding)
  for (int columns = 1; columns <= 10; ++columns)
    EXPECT_EQ(recent_choice(product(columns, 0x50000), kTarget), choice);
#endif
  EXPECT_EQ(recent_choice(product(11, 0x10000), kTarget), nullptr);
  EXPECT_EQ(recent_choice(product(1, 0x10002), kTarget), nullptr);
}

TEST(RecentChoices, BelongToOneThread) {
  shares_choice(problem_at(0x10000));
  std::thread([] { EXPECT_EQ(recent_choice(problem_at(0x10000), kTarget), nullptr); }).join();
}

}  // namespace
}  // namespace tilewright
