// An operator that has never run on its hardware is taken only if it is named, or has won.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "assertions.h"
#include "dispatch/discovery.h"
#include "ops/all.h"
#include "ops/moe/steps.h"
#include "tilewright/tuning.h"

namespace tilewright {
namespace {

using Names = std::vector<std::string>;

/// A made-up operation, whose call only tells which operator ran.
struct Errand {
  std::string* ran = nullptr;
  int size = 1;
};

class Runner final : public Operator<Errand> {
 public:
  Runner(OperatorInfo info, double cost, int largest)
      : Operator(std::move(info)), cost_(cost), largest_(largest) {}

  [[nodiscard]] std::string_view refusal(const Errand& errand, const Target&) const override {
    return errand.size > largest_ ? "too large" : "";
  }
  [[nodiscard]] double cost(const Errand&, const Target&) const override { return cost_; }
  void run(const Errand& errand, const Launch&) const override { *errand.ran = info().name; }

 private:
  double cost_;
  int largest_;
};

void add_runners(OperatorList<Errand>& list) {
  const auto add = [&](const char* name, Backend backend, bool never_run, double cost, int most) {
    list.push_back(std::make_unique<Runner>(
        OperatorInfo{.name = name, .backend = backend, .never_run = never_run}, cost, most));
  };
  add("portable.new", Backend::kPortable, true, 2, 9);
  add("cpu.new", Backend::kCpu, true, 1, 9);
  add("cpu.old", Backend::kCpu, false, 3, 5);
}

void define(const Errand& /*errand*/) {}
bool has_empty_output(const Errand& /*errand*/) { return false; }
TuningKey tuning_key(const Errand& errand, Device /*device*/) { return {errand.size}; }

}  // namespace

template <>
inline constexpr Backends<Errand> kBackends<Errand>{define, add_runners, add_runners};

namespace testing {
namespace {

std::string runner_of(int size, std::string_view backend = {}) {
  std::string ran;
  dispatch(Errand{.ran = &ran, .size = size}, Device::cpu(), {.backend = backend});
  return ran;
}

Names names_of(const std::vector<OperatorDescription>& operators) {
  Names names;
  for (const auto& each : operators) names.push_back(each.name + (each.never_run ? "!" : ""));
  return names;
}

Names listed(int size) {
  return names_of(list_operators(Errand{.size = size}, setting_for(Device::cpu(), {})));
}

TEST(NeverRun, APlainCallPassesItOverThoughItIsCheaper) {
  EXPECT_EQ(runner_of(1), "cpu.old");
  EXPECT_EQ(listed(1), (Names{"cpu.old", "cpu.new!", "portable.new!"}));
}

TEST(NeverRun, APlainCallFailsRatherThanTakeIt) {
  try {
    FAIL() << runner_of(7);
  } catch (const InvalidArgument& error) {
    EXPECT_NE(std::string(error.what()).find("portable.new and 1 more: has never run"),
              std::string::npos);
  }
}

TEST(NeverRun, ItsNameOrItsBackEndsRunsIt) {
  EXPECT_EQ(runner_of(1, "cpu.new"), "cpu.new");
  EXPECT_EQ(runner_of(1, "portable"), "portable.new");
  EXPECT_EQ(runner_of(7, "cpu"), "cpu.new");
  EXPECT_EQ(runner_of(1, "cpu"), "cpu.old");
}

TEST(NeverRun, AWinCountsOnlyForItsSize) {
  tune::publish<Errand>({{TuningKey{2}, operators_on<Errand>(Device::Kind::kCpu).front().get()}});
  EXPECT_EQ(runner_of(2), "portable.new");
  EXPECT_EQ(listed(2), (Names{"portable.new!", "cpu.old", "cpu.new!"}));
  EXPECT_EQ(runner_of(3), "cpu.old");
  tune::publish<Errand>({});
  EXPECT_EQ(runner_of(2), "cpu.old");
}

/// While it lives, the CPU's best GEMM counts as never run.
class NeverRunGemm : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::vector found = get_operators(gemm);
    if (found.size() < 2) GTEST_SKIP() << "needs two instruction sets";
    name = found.front().name;
    mark(true);
  }
  void TearDown() override { mark(false); }

  void mark(bool never_run) const {
    for (const auto& each : operators_on<GemmProblem>(Device::Kind::kCpu)) {
      if (each->info().name == name) const_cast<OperatorInfo&>(each->info()).never_run = never_run;
    }
  }

  Tensors t;
  GemmArguments gemm{.a = t.normal(kFloat32, {64, 256}),
                     .b = t.normal(kFloat32, {256, 64}),
                     .out = t.normal(kFloat32, {64, 64})};
  std::string name;
};

TEST_F(NeverRunGemm, ASearchEntersItOnlyIfItCanCheckIt) {
  SearchOptions options{.most_launches = 1, .final_milliseconds = 1, .warm_up = false};
  const auto entry = [&] {
    const std::vector all = search({gemm}, options).measurements;
    return all.back().operator_name == name ? all.back() : Measurement{.rounds = -1};
  };
  EXPECT_EQ(entry().rounds, -1);
  EXPECT_THROW(search({gemm}, options, {.backend = name}), InvalidArgument);
  options.is_right = [](const std::string&) { return true; };
  EXPECT_GT(entry().rounds, 0);
  options.is_right = [&](const std::string& each) { return each != name; };
  EXPECT_EQ(entry().rounds, 0);
}

TEST_F(NeverRunGemm, ATuningEntryPutsItFirst) {
  EXPECT_EQ(get_operators(gemm).back().name, name);
  const std::vector<TuningEntry> entries{
      {.shape =
           GemmShape{.m = 64, .n = 64, .k = 256, .a = kFloat32, .b = kFloat32, .out = kFloat32},
       .device = tuning_name(Device::cpu()),
       .operator_name = name}};
  EXPECT_TRUE(install_tuning(entries).empty());
  EXPECT_EQ(names_of(get_operators(gemm)).front(), name + "!");
  install_tuning({});
}

TEST_F(NeverRunGemm, InfoNamesIt) {
  EXPECT_EQ(devices().front().never_run, Names{name});
  EXPECT_EQ(std::ranges::count(build_info().never_run, name), 1);
}

TEST(NeverRun, ARoutedLayerTakesItOnceItHasWonBothGemms) {
  const auto& gemms = operators_on<GemmProblem>(Device::Kind::kCuda);
  if (gemms.empty() || !gemms.front()->info().never_run) GTEST_SKIP() << "needs such a GEMM";
  const auto dense = [](std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(nullptr, kBFloat16, shape);
  };
  const RoutedMoeProblem problem = validate(RoutedMoeArguments{.x = dense({512, 256}),
                                                               .logits = dense({512, 8}),
                                                               .w_gate_up = dense({8, 512, 256}),
                                                               .w_down = dense({8, 256, 256}),
                                                               .top_k = 2,
                                                               .out = dense({512, 256})},
                                            Purpose::kDiscovery);
  Setting b200 = setting_for(Device::cpu(), {}, "100a");
  b200.follows_tuning = true;
  const MoeSteps steps(problem.layer, MoeSteps::kAlignment);
  const auto choice_after = [&](const std::vector<GemmProblem>& won) {
    tune::Winners<GemmProblem> winners;
    for (const auto& each : won) winners[tuning_key(each, b200.device)] = gemms.front().get();
    tune::publish(std::move(winners));
    return Candidates(problem, b200).best().info().name;
  };
  EXPECT_EQ(choice_after({steps.up}), "portable.steps");
  EXPECT_EQ(choice_after({steps.up, steps.down}), "blackwell.steps");
  EXPECT_EQ(choice_after({}), "portable.steps");
}

}  // namespace
}  // namespace testing
}  // namespace tilewright
