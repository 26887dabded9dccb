// Small inputs whose answers can be worked out on paper. They pin down the reference, and every
// CPU operator must give them too.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <string>

#include "assertions.h"

namespace tilewright::testing {
namespace {

class KnownValues : public ::testing::TestWithParam<std::string> {
 protected:
  /// One head with one dimension and Q = 1, so the keys are the logits.
  AttentionArguments line(int queries, const Values& keys, const Values& values) {
    const std::int64_t count = std::ssize(values);
    return {.q = t.of(kFloat32, {1, 1, queries, 1}, {1}),
            .k = t.of(kFloat32, {1, 1, count, 1}, keys),
            .v = t.of(kFloat32, {1, 1, count, 1}, values),
            .out = t.poisoned(kFloat32, {1, 1, queries, 1}),
            .lse = t.poisoned(kFloat32, {1, 1, queries})};
  }

  TensorView run(const auto& arguments) {
    call(arguments, {.backend = GetParam()});
    return arguments.out;
  }

  Tensors t;
};

TEST_P(KnownValues, WeighsValuesBySoftmax) {
  AttentionArguments a = line(1, {0, std::log(3)}, {4, 8});
  EXPECT_TRUE(near(run(a), {7}));
  EXPECT_TRUE(near(a.lse, {std::log(4)}));
  a.options.scale = -1;
  EXPECT_TRUE(near(run(a), {5}));
  a.options.scale = 0;
  EXPECT_TRUE(near(run(a), {6}));
}

TEST_P(KnownValues, BandsAlignBottomRight) {
  AttentionArguments a = line(2, {0}, {0, 1, 2, 3, 4});
  a.options.window = {.left = 1, .right = 1};
  EXPECT_TRUE(near(run(a), {3, 3.5}));
  a.options = {.causal = true};
  EXPECT_TRUE(near(run(a), {1.5, 2}));
  a = line(5, {0}, {2, 4});
  a.options.causal = true;
  EXPECT_TRUE(near(run(a), {0, 0, 0, 2, 3}));
  EXPECT_TRUE(near(a.lse, {-kInf, -kInf, -kInf, 0, std::log(2)}));
}

TEST_P(KnownValues, CapsThenAppliesAlibiThenMasks) {
  AttentionArguments a = line(1, {10000, -10000}, {1, 0});
  a.options = {.softcap = 2, .alibi_slopes = t.of(kFloat32, {1}, {3})};
  a.mask = t.of(kFloat32, {2}, {0, 1});
  EXPECT_TRUE(near(run(a), {0.5}));  // Both logits are -1.
  EXPECT_TRUE(near(a.lse, {std::log(2) - 1}));
}

TEST_P(KnownValues, SinksJoinOnlyTheDenominator) {
  AttentionArguments a = line(2, {0}, {8});
  a.options = {.causal = true, .scale = 5, .sinks = t.of(kFloat64, {1}, {std::log(3)})};
  EXPECT_TRUE(near(run(a), {0, 2}));
  EXPECT_TRUE(near(a.lse, {std::log(3), std::log(4)}));
}

TEST_P(KnownValues, OnlyFalseAndMinusInfinityHideAKey) {
  AttentionArguments a = line(2, {0}, {1, 2, 6});
  a.mask = t.of(kBool, {2, 3}, {1, 1, 0, 0, 0, 0});
  EXPECT_TRUE(near(run(a), {1.5, 0}));
  a.mask = t.of(kFloat32, {2, 1}, {std::numeric_limits<float>::lowest(), -kInf});
  EXPECT_TRUE(near(run(a), {3, 0}));
  a.mask = t.of(kFloat64, {}, {std::numeric_limits<double>::lowest()});
  EXPECT_TRUE(near(run(a), {3, 3}));
}

TEST_P(KnownValues, HugeLogitsAreExact) {
  EXPECT_TRUE(near(run(line(1, {-3e38}, {1, 2, 3, 4})), {2.5}));
  for (const int needle : {0, 150, 299}) {
    Values values(300, 1);
    values[needle] = 7;
    AttentionArguments a = line(20, values, values);
    fill(a.q, 1e38);  // q.k is past fp32, but the logit is not.
    a.options.scale = 0.3;
    EXPECT_TRUE(near(run(a), Values(20, 7), 0));
  }
}

TEST_P(KnownValues, QueryHeadsShareKvHeadsInRuns) {
  AttentionArguments a = t.dense({.batch = 1, .heads = 6, .queries = 1, .keys = 1, .value_dim = 1});
  a.v = t.of(kFloat32, {1, 2, 1, 1}, {0, 1});
  EXPECT_TRUE(near(run(a), {0, 0, 0, 1, 1, 1}));
}

TEST_P(KnownValues, EmptyRequestsAndPaddingGiveZeros) {
  Tensors::Sizes sizes{.heads = 1, .kv_heads = 1, .queries = 5, .keys = 9, .value_dim = 1};
  VarlenAttentionArguments a = t.packed(sizes, {1, 1, 2, 3, 4}, {0, 0, 3, 3, 8});
  fill(a.q, 0);
  a.v = t.of(kFloat32, {9, 1, 1}, {0, 1, 2, 0, 1, 2, 3, 4, kNan});
  EXPECT_TRUE(near(run(a), {0, 1, 0, 2, 0}));
  EXPECT_TRUE(near(a.lse, {-kInf, std::log(3), -kInf, std::log(5), -kInf}));

  sizes.keys = 0;
  EXPECT_TRUE(near(run(t.dense(sizes)), Values(10, 0)));
  EXPECT_TRUE(near(run(t.packed(sizes, {0}, {0})), Values(5, 0)));
  EXPECT_TRUE(near(run(t.paged(sizes, {0, 2}, {0}, 16, kFloat32)), Values(5, 0)));
  EXPECT_NO_THROW(run(t.dense({.batch = 0})));
  EXPECT_NO_THROW(run(t.dense({.heads = 0, .kv_heads = 0})));
}

TEST_P(KnownValues, UnusedPagesAndSlotsNeverReachTheOutput) {
  const Values pool{4, 10, kNan, kNan, kNan, kNan, kNan, kNan, 1};
  const PagedAttentionArguments a{.q = t.of(kFloat16, {1, 1, 1}, {0}),
                                  .k_cache = t.of(kFloat8E4M3, {3, 3, 1, 1}, pool),
                                  .v_cache = t.of(kFloat8E4M3, {3, 3, 1, 1}, pool),
                                  .cu_seqlens_q = t.indices({0, 1}),
                                  .kv_lens = t.indices({8}),
                                  .block_table = t.of(kInt32, {1, 4}, {-1, 2, 0, -1}),
                                  .out = t.poisoned(kFloat16, {1, 1, 1}),
                                  .v_scale = 0.5F,
                                  .out_scale = t.of(kFloat32, {}, {0.125}),
                                  .options = {.window = {.left = 2}}};
  EXPECT_TRUE(near(run(a), {20}));
}

TEST_P(KnownValues, CacheWritesDivideSaturateAndSkip) {
  const WriteKvCacheArguments a{.k = t.of(kFloat32, {3, 2, 1}, {1, 2, 3, 4, -1000, 1000}),
                                .v = t.of(kFloat32, {3, 2, 1}, {6}),
                                .k_cache = t.of(kFloat8E4M3, {2, 2, 2, 1}, {9}),
                                .v_cache = t.of(kFloat8E4M3, {2, 2, 2, 1}, {9}),
                                .slots = t.indices({3, -5, 0}),
                                .k_scale = t.of(kFloat32, {2}, {2, 0.5}),
                                .v_scale = 3.0F};
  call(a, {.backend = GetParam()});
  EXPECT_TRUE(near(a.k_cache, {-448, 448, 9, 9, 9, 9, 0.5, 4}));
  EXPECT_TRUE(near(a.v_cache, {2, 2, 9, 9, 9, 9, 2, 2}));
}

TEST_P(KnownValues, MergesIgnoreEmptySides) {
  const MergeAttentionArguments a{.out_a = t.of(kFloat32, {4, 1, 1}, {4, kNan, kNan, 1}),
                                  .lse_a = t.of(kFloat32, {1, 4}, {0, -kInf, -kInf, -3e38}),
                                  .out_b = t.of(kFloat32, {4, 1, 1}, {8, 5, kNan, 3}),
                                  .lse_b = t.of(kFloat32, {1, 4}, {std::log(3), 2, -kInf, -3e38}),
                                  .out = t.poisoned(kFloat32, {4, 1, 1}),
                                  .lse = t.poisoned(kFloat32, {1, 4})};
  EXPECT_TRUE(near(run(a), {7, 5, 0, 2}));
  EXPECT_TRUE(near(a.lse, {std::log(4), 2, -kInf, -3e38}));
}

INSTANTIATE_TEST_SUITE_P(Reference, KnownValues, ::testing::Values("reference"));
INSTANTIATE_TEST_SUITE_P(Cpu, KnownValues, ::testing::ValuesIn(cpu_operators()));

}  // namespace
}  // namespace tilewright::testing
