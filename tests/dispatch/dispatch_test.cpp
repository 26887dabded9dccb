// How an operator is chosen and given its workspace.
#include "dispatch/dispatch.h"

#include <gtest/gtest.h>

#include <cstddef>
#include <new>
#include <string>
#include <vector>

#include "assertions.h"
#include "ops/all.h"

namespace tilewright::testing {
namespace {

TEST(Dispatch, TheWidestInstructionSetComesFirstAndRuns) {
  Tensors t;
  const AttentionArguments a = t.dense({.queries = 30, .keys = 50});
  const std::vector<OperatorDescription> found = get_operators(a);
  EXPECT_EQ(found.front().name, "cpu." + build_info().cpu_instruction_set);
  EXPECT_EQ(found.back().name, "cpu.baseline");
  call(a, {.backend = found.front().name});
  const Values forced = values_of(a.out);
  call(a);
  EXPECT_TRUE(near(a.out, forced, 0));
}

TEST(Dispatch, TheReferenceIsListedOnlyWhenNamed) {
  Tensors t;
  for (const OperatorDescription& found : get_operators(t.dense({})))
    EXPECT_EQ(found.backend, "cpu");
  ASSERT_EQ(get_operators(t.dense({}), {.backend = "reference"}).size(), 1);
  EXPECT_EQ(devices().front().backends, (std::vector<std::string>{"cpu", "reference"}));
}

TEST(Dispatch, AWrongContextIsRefusedEvenWithNothingToDo) {
  Tensors t;
  for (const AttentionArguments& a : {t.dense({}), t.dense({.queries = 0})}) {
    EXPECT_TRUE(rejects(a, R"(backend is "hopper", but for this call on cpu it must be "cpu")",
                        {.backend = "hopper"}));
    EXPECT_TRUE(rejects(a, R"(backend is "cp")", {.backend = "cp"}));
    EXPECT_TRUE(rejects(a, "threads is -1", {.threads = -1}));
    EXPECT_THROW(get_operators(a, {.backend = "cp"}), InvalidArgument);
  }
}

TEST(Dispatch, RefusalsAreGroupedByReason) {
  const OperatorInfo first{.name = "portable.a", .backend = Backend::kPortable};
  const OperatorInfo second{.name = "portable.b", .backend = Backend::kPortable};
  try {
    reject_all({{&first, "needs 16-bit inputs"}, {&second, "needs 16-bit inputs"}}, "portable",
               Device::cuda());
  } catch (const InvalidArgument& error) {
    EXPECT_STREQ(error.what(),
                 "backend is \"portable\", which does not support this call on cuda:0:\n"
                 "  portable.a and 1 more: needs 16-bit inputs");
  }
}

TEST(Dispatch, WorkspaceComesOnceFromTheCaller) {
  Tensors t;
  const AttentionArguments a = t.dense({});
  std::vector<std::size_t> requests;
  std::vector<char> memory(get_operators(a).front().workspace_bytes);
  call(a, {.allocate = [&](std::size_t bytes) {
         requests.push_back(bytes);
         return memory.data();
       }});
  EXPECT_EQ(requests, std::vector{memory.size()});
  EXPECT_TRUE(
      rejects(a, "allocate returned", {.allocate = [&](std::size_t) { return &memory[1]; }}));
  EXPECT_THROW(call(a, {.allocate = [](std::size_t) { return nullptr; }}), std::bad_alloc);
}

TEST(Dispatch, WorkspaceStopsGrowingWithLength) {
  Tensors t;
  const auto bytes = [&](int length) {
    return get_operators(t.dense({.batch = 1, .queries = length, .keys = length}))
        .front()
        .workspace_bytes;
  };
  EXPECT_EQ(bytes(256), bytes(4096));
}

TEST(Dispatch, BatchInvariantPricesIgnoreTheBatch) {
  Tensors t;
  const auto sizes = [](PagedAttentionArguments arguments, bool invariant) {
    arguments.options.batch_invariant = invariant;
    const AttentionProblem priced = priced_as(validate(arguments));
    return std::vector{priced.batch, priced.q_rows, priced.kv_rows, priced.pages};
  };
  const PagedAttentionArguments alone = t.paged({.queries = 1}, {0, 1}, {5}, 4, kFloat32);
  const PagedAttentionArguments shared = t.paged({.keys = 40}, {0, 1, 3}, {5, 40}, 4, kFloat32);
  EXPECT_NE(sizes(alone, false), sizes(shared, false));
  EXPECT_EQ(sizes(alone, true), sizes(shared, true));
}

}  // namespace
}  // namespace tilewright::testing
