// The public search on real kernels, and what installed tuning does to plain calls.
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include "assertions.h"

namespace tilewright::testing {
namespace {

class Tuning : public ::testing::Test {
 protected:
  void TearDown() override { install_tuning({}); }

  static constexpr GemmShape kShape{.m = 24,
                                    .n = 40,
                                    .k = 1100,
                                    .b_column_major = true,
                                    .a = kFloat32,
                                    .b = kFloat32,
                                    .out = kFloat32};

  GemmArguments product(std::int64_t m = kShape.m, DType dtype = kFloat32) {
    return {.a = t.normal(dtype, {m, kShape.k}),
            .b = t.normal(dtype, {kShape.n, kShape.k}).transposed(0, 1),
            .out = t.poisoned(dtype, {m, kShape.n})};
  }

  static std::string chosen(const AnyArguments& arguments) {
    return get_operators(arguments).front().name;
  }

  /// An entry for the operator that the cost model likes least.
  static TuningEntry unlikely(const decltype(TuningEntry::shape)& shape,
                              const AnyArguments& arguments) {
    return {.shape = shape,
            .device = tuning_name(Device::cpu()),
            .operator_name = get_operators(arguments).back().name};
  }

  Tensors t;
};

TEST_F(Tuning, APlainCallRunsTheWinnerUntilItIsRemoved) {
  const GemmArguments a = product();
  const std::string untuned = chosen(a);
  const std::vector entries{unlikely(kShape, a)};
  gemm(a, {.backend = entries[0].operator_name});
  const Values forced = values_of(a.out);
  gemm(a);
  ASSERT_FALSE(near(a.out, forced, 0));

  EXPECT_TRUE(install_tuning(entries).empty());
  gemm(a);
  EXPECT_TRUE(near(a.out, forced, 0));
  EXPECT_EQ(get_operators(a, {.backend = "cpu"}).front().name, untuned);
  install_tuning({});
  EXPECT_EQ(chosen(a), untuned);
}

TEST_F(Tuning, AnotherSizeTypeLayoutOrAlignmentIsAMiss) {
  std::vector others{product(kShape.m + 1), product(kShape.m, kFloat16), product(), product()};
  others[2].b = t.normal(kFloat32, {kShape.k, kShape.n});
  others[3].a = narrowed(t.normal(kFloat32, {kShape.m, kShape.k + 4}), 1, 1, kShape.k);
  const std::vector entries{unlikely(kShape, product())};
  install_tuning(entries);
  EXPECT_EQ(chosen(product()), entries[0].operator_name);
  for (const GemmArguments& other : others) EXPECT_NE(chosen(other), entries[0].operator_name);
}

TEST_F(Tuning, BatchInvariantCallsAreLeftAlone) {
  AttentionArguments a = t.dense({});
  const std::string untuned = chosen(a);
  const AttentionShape shape{.batch = 2,
                             .heads = 4,
                             .kv_heads = 2,
                             .q_len = 3,
                             .kv_len = 5,
                             .dim = 8,
                             .value_dim = 8,
                             .dtype = kFloat32};
  install_tuning(std::vector{unlikely(shape, a)});
  EXPECT_EQ(chosen(a), "cpu.baseline");
  a.options.batch_invariant = true;
  EXPECT_EQ(chosen(a), untuned);
}

TEST_F(Tuning, EntriesThatDoNotFitArePassedOverWithTheirReasons) {
  std::vector entries(7, unlikely(kShape, product()));
  entries[1].device = "CPU of the future";
  entries[2].operator_name = "cpu.retired";
  entries[3].operator_name = "reference.fp64";
  entries[4].tiling = Tiling{.rows = 7};
  entries[5].shape = GemmShape{.m = -1, .n = 1, .k = 1};
  entries[6].shape = GemmShape{.m = 1, .n = 1, .k = 1, .a = kInt8};
  const std::vector<std::string> reasons{"another device", "no operator", "no operator",
                                         "tiling",         "size of -1",  "dtype"};
  const std::vector<PassedOver> passed = install_tuning(entries);
  ASSERT_EQ(passed.size(), reasons.size());
  for (std::size_t i = 0; i < passed.size(); ++i) {
    EXPECT_EQ(passed[i].entry, i + 1);
    EXPECT_NE(passed[i].reason.find(reasons[i]), std::string::npos) << passed[i].reason;
  }
  EXPECT_EQ(chosen(product()), entries[0].operator_name);
}

TEST_F(Tuning, ItMayChangeWhileAnotherThreadCalls) {
  const GemmArguments a = product();
  gemm(a, {.backend = "reference"});
  const Values exact = values_of(a.out);
  const std::vector entries{unlikely(kShape, a)};
  const std::jthread caller([&] {
    for (int call = 0; call < 50; ++call) {
      gemm(a, {.threads = 1});
      EXPECT_TRUE(near(a.out, exact, 1e-3));
    }
  });
  for (int change = 0; change < 2000; ++change) install_tuning({entries.data(), change % 2U});
}

TEST_F(Tuning, ASearchVisitsEveryCopyAndStartsFromTheCostModel) {
  const std::vector copies{product(), product(), product()};
  const std::string untuned = chosen(copies[0]);
  const std::vector entries{unlikely(kShape, copies[0])};
  install_tuning(entries);
  std::vector<int> peer_copies;
  const SearchResult result =
      search(copies,
             {.effort = Effort::kExhaustive,
              .most_launches = 4,
              .flush_instruction_cache = true,
              .is_right = [&](const std::string& name) { return name == entries[0].operator_name; },
              .peer = [&](int copy) { peer_copies.push_back(copy); }});

  ASSERT_EQ(result.measurements.size(), get_operators(copies[0]).size());
  EXPECT_EQ(result.measurements.front().operator_name, untuned);
  EXPECT_EQ(result.winner, result.measurements.size() - 1);
  EXPECT_GT(result.measurements.back().microseconds, 0);
  EXPECT_GT(std::ranges::max(peer_copies), 0);
  for (const GemmArguments& copy : copies) {
    const Values searched = values_of(copy.out);
    gemm(copy);
    EXPECT_TRUE(near(copy.out, searched, 0));
  }
}

TEST_F(Tuning, ASearchRefusesWhatItCannotTime) {
  EXPECT_THROW(search(std::vector<GemmArguments>{}, {}), InvalidArgument);
  EXPECT_THROW(search({product(0)}, {}), InvalidArgument);
  EXPECT_THROW(search({product(), product(3)}, {}), InvalidArgument);
  EXPECT_THROW(search({product()}, {.most_launches = 0}), InvalidArgument);
  EXPECT_THROW(search({product()}, {.final_milliseconds = kNan}), InvalidArgument);
  EXPECT_THROW(search({product()}, {}, {.backend = "hopper"}), InvalidArgument);
}

}  // namespace
}  // namespace tilewright::testing
