// The tuner's search, on made-up kernels and a made-up clock.
#include "tune/race.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <random>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace tilewright::tune {
namespace {

struct Kernel {
  double estimate = 0, microseconds = 0;
  bool wrong = false;
  int splits = 1;
  bool never_run = false;
};

/// A kernel's name is its index. Each launch moves the clock on.
struct Track {
  SearchResult run(const std::vector<Kernel>& kernels, SearchOptions options = {},
                   double peer_microseconds = 0) {
    launches.assign(kernels.size(), 0);
    std::vector<Entrant> entrants;
    entrants.reserve(kernels.size());
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      Entrant& entrant = entrants.emplace_back();
      entrant.measurement.operator_name = std::to_string(i);
      entrant.measurement.tiling.splits = kernels[i].splits;
      entrant.measurement.estimate = kernels[i].estimate;
      entrant.never_run = kernels[i].never_run;
      entrant.launch = [&, i] {
        launches[i] += 1;
        now += kernels[i].microseconds * slowdown(now);
      };
    }
    options.is_right = [&](const std::string& name) {
      EXPECT_TRUE(checked.insert(name).second);
      return !kernels[std::stoul(name)].wrong;
    };
    std::function<void()> peer;
    if (peer_microseconds > 0) peer = [&] { now += peer_microseconds; };
    return race(entrants, peer, options, [&](std::span<const Lap> laps) {
      std::vector<double> times;
      for (const Lap& lap : laps) {
        const double start = now;
        for (int launch = 0; launch < lap.launches; ++launch) lap.launch();
        times.push_back((now - start) / lap.launches);
      }
      return times;
    });
  }

  double now = 0;
  std::function<double(double)> slowdown = [](double /*now*/) { return 1.0; };
  std::vector<int> launches;
  std::set<std::string> checked;
};

TEST(Race, TheFastestWinsWhateverTheModelSays) {
  const SearchResult result = Track().run({{100, 130}, {110, 120}, {150, 100}}, {}, 90);
  EXPECT_EQ(result.winner, 2);
  EXPECT_DOUBLE_EQ(result.measurements[2].microseconds, 100);
  EXPECT_DOUBLE_EQ(result.measurements[2].default_microseconds, 130);
  EXPECT_DOUBLE_EQ(result.peer_microseconds, 90);
}

TEST(Race, TheDefaultKeepsATie) {
  EXPECT_EQ(Track().run({{100, 100}, {110, 99.8}}).winner, 0);
  EXPECT_EQ(Track().run({{100, 100}, {110, 99}}).winner, 1);
}

TEST(Race, OnlyAnExhaustiveSearchRunsWhatTheModelRulesOut) {
  const std::vector<Kernel> kernels{{100, 100}, {500, 50}};
  Track track;
  EXPECT_EQ(track.run(kernels).winner, 0);
  EXPECT_EQ(track.launches[1], 0);
  EXPECT_EQ(Track().run(kernels, {.effort = Effort::kExhaustive}).winner, 1);
}

TEST(Race, WhatHasNeverRunIsNotPrunedAndIsCheckedBeforeItsFirstLaunch) {
  const Kernel right{.estimate = 5000, .microseconds = 50, .never_run = true};
  const Kernel wrong{.estimate = 10, .microseconds = 10, .wrong = true, .never_run = true};
  Track track;
  EXPECT_EQ(track.run({{100, 100}, wrong, right}).winner, 2);
  EXPECT_EQ(track.launches[1], 0);
}

TEST(Race, ASplitThatChangesNothingIsTimedOnce) {
  Track track;
  const Kernel idle_split{.estimate = 100, .microseconds = 100, .splits = 2};
  const Kernel real_split{.estimate = 101, .microseconds = 90, .splits = 4};
  EXPECT_EQ(track.run({{100, 100}, idle_split, {100, 95}, real_split}).winner, 3);
  EXPECT_EQ(track.launches[1], 0);
  EXPECT_GT(track.launches[2], 0);
}

TEST(Race, SlowKernelsLeaveEarlyAndAreNeverChecked) {
  Track track;
  const SearchResult result = track.run({{100, 100}, {101, 5000}, {102, 130}, {103, 108}});
  std::vector<int> rounds(4);
  std::ranges::transform(result.measurements, rounds.begin(), &Measurement::rounds);
  EXPECT_EQ(rounds, (std::vector{4, 1, 2, 3}));
  EXPECT_EQ(track.checked, std::set<std::string>{"0"});
}

TEST(Race, AWrongKernelNeitherWinsNorPutsOthersOut) {
  for (const Effort effort : {Effort::kPruned, Effort::kExhaustive}) {
    const SearchOptions options{.effort = effort};
    const SearchResult result = Track().run({{100, 100}, {110, 1, true}, {120, 80}}, options);
    EXPECT_EQ(result.winner, 2);
    EXPECT_TRUE(result.measurements[1].wrong);
    EXPECT_EQ(Track().run({{1, 1, true}, {110, 100}, {120, 80}}, options).winner, 2);
    EXPECT_FALSE(Track().run({{100, 100, true}, {110, 100, true}}, options).winner);
  }
  EXPECT_FALSE(Track().run({{100, 100, true}, {110, 90}}, {.effort = Effort::kDefaultOnly}).winner);
}

TEST(Race, ACardThatSlowsDownFavoursNobody) {
  Track track;
  track.slowdown = [](double now) { return 1 + (0.15 * std::min(now / 250'000, 1.0)); };
  EXPECT_EQ(track.run({{200, 204}, {201, 204}, {202, 204}, {203, 200}}).winner, 3);
}

TEST(Race, NoResultRestsOnMoreLaunchesThanAllowed) {
  for (const int most : {1, 3, 10, 1000}) {
    Track track;
    const SearchResult result =
        track.run({{5, 5}, {6, 4}, {7, 50}}, {.most_launches = most, .warm_up = false});
    EXPECT_EQ(result.winner, 1);
    for (const Measurement& each : result.measurements) EXPECT_LE(each.launches, most);
    EXPECT_LE(track.launches[1], 1 + (3 * most));
  }
}

TEST(Race, ALongKernelRunsOnlyAFewTimes) {
  Track track;
  EXPECT_EQ(track.run({{1e6, 1e6}, {1.1e6, 0.9e6}, {1.2e6, 1.1e6}}).winner, 1);
  EXPECT_EQ(track.launches, (std::vector{6, 5, 1}));
}

TEST(Race, UnderNoiseThePrunedWinnerIsWithinTwoPercentAndFarQuicker) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat.
  std::uniform_real_distribution<double> unit;
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<Kernel> kernels(40);
    for (Kernel& kernel : kernels) {
      kernel.microseconds = 200 * (1 + (2 * unit(random) * unit(random)));
      kernel.estimate = kernel.microseconds * (0.85 + (0.3 * unit(random)));
    }
    std::ranges::sort(kernels, {}, &Kernel::estimate);
    Track pruned;
    pruned.slowdown = [&](double /*now*/) { return 1 + (0.04 * unit(random)); };
    const double won = kernels[pruned.run(kernels).winner.value_or(39)].microseconds;
    EXPECT_LT(won, 1.02 * std::ranges::min(kernels, {}, &Kernel::microseconds).microseconds);
    EXPECT_LE(won, kernels[0].microseconds);
    Track exhaustive;
    exhaustive.run(kernels, {.effort = Effort::kExhaustive});
    EXPECT_LT(4 * pruned.now, exhaustive.now);
  }
}

}  // namespace
}  // namespace tilewright::tune
