// The Hopper kernels' index arithmetic, run on the host: every launch must meet each visible pair
// of a query and a key exactly once, and stay within its workspace.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "core/divisor.h"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "ops/attention/hopper/schedule.h"

namespace tilewright::cuda::schedule {
namespace {

using hopper::Config;
using hopper::schedule_of;
using hopper::Transport;

constexpr Target kH100{.sm = 90, .processors = 132, .shared_memory = 227 * 1024};

/// A paged or packed problem that owns its lengths.
struct Batch {
  std::vector<int> q_starts{0}, kv_starts{0}, kv_lens;
  AttentionProblem shape;

  void add(int count, int q_len, int kv_len) {
    for (int i = 0; i < count; ++i) {
      q_starts.push_back(q_starts.back() + q_len);
      kv_starts.push_back(kv_starts.back() + kv_len);
      kv_lens.push_back(kv_len);
    }
  }

  [[nodiscard]] AttentionProblem problem() const {
    AttentionProblem problem = shape;
    problem.batch = static_cast<int>(kv_lens.size());
    problem.q_rows = q_starts.back();
    problem.kv_rows =
        shape.layout == KvLayout::kPaged ? std::ranges::max(kv_lens) : kv_starts.back();
    problem.cu_seqlens_q = {.data = q_starts.data(), .row = 1};
    problem.cu_seqlens_k = {.data = kv_starts.data(), .row = 1};
    problem.kv_lens = {.data = kv_lens.data(), .row = 1};
    return problem;
  }
};

Batch paged_batch(int heads, int kv_heads) {
  return {.shape = {.layout = KvLayout::kPaged,
                    .heads = heads,
                    .kv_heads = kv_heads,
                    .dim = 128,
                    .value_dim = 128,
                    .page_size = 16,
                    .band = {.right = 0}}};
}

constexpr Config kPagedKernel{.dim = 128, .transport = Transport::kPaged};

/// The plan for some entries, by the steps that planner.cuh takes in parallel.
struct HostPlan {
  Counts counts;
  std::vector<PlannedRequest> entries;

  HostPlan(const AttentionProblem& problem, const Schedule& schedule,
           const std::vector<Entry>& given) {
    const Tiling& tiling = schedule.tiling;
    Workload workload;
    for (const Entry& entry : given) workload = workload + Demand(tiling, entry).workload;
    const SplitRule rule = choose_split_rule(tiling, workload, schedule.workers, schedule.partials,
                                             problem.batch_invariant);
    for (const Entry& entry : given) {
      const Demand demand(tiling, entry);
      entries.push_back(plan_request(entry, demand, rule, workload, schedule.workers));
      entries.back().before = counts;
      counts = counts + counts_of(entries.back(), demand);
    }
    EXPECT_LE(counts.partial_rows, schedule.partials.rows);
  }

  [[nodiscard]] std::vector<Tile> tiles(const Schedule& schedule) const {
    std::vector<Tile> all;
    std::array<int, kQueues> holder{};
    for (int index = 0; index < counts.total(); ++index) {
      const QueuePlace place = queue_place(counts, index);
      int& at = holder.at(place.queue);
      while (!entries.at(at).holds(place)) ++at;
      EXPECT_EQ(find_holder(entries.data(), static_cast<int>(entries.size()), counts, place), at);
      all.push_back(
          planned_tile(schedule.tiling, counts, entries[at], at, place, schedule.workers));
    }
    return all;
  }
};

std::vector<Entry> entries_of(const AttentionProblem& problem) {
  std::vector<Entry> entries(problem.batch);
  for (int i = 0; i < problem.batch; ++i) entries[i].request = problem.request(i);
  return entries;
}

/// A launch's tiles in the order of their indices.
std::vector<Tile> tiles_of(const AttentionProblem& problem, const Schedule& schedule) {
  const Tiling& tiling = schedule.tiling;
  std::vector<Tile> tiles;
  if (!schedule.planned) {
    for (int index = 0; index < schedule.order.groups * schedule.order.tiles; ++index) {
      const auto [group, tile] = schedule.order.at(index);
      tiles.push_back(
          tiling.tile(problem.request(0), group / tiling.groups, group % tiling.groups, tile));
    }
    return tiles;
  }
  return HostPlan(problem, schedule, entries_of(problem)).tiles(schedule);
}

/// Records the keys that consumers would give to each row of each group.
class Coverage {
 public:
  Coverage(const Config& config, const AttentionProblem& problem, const Tiling& tiling)
      : config_(config), problem_(problem), tiling_(tiling), ranges_(problem.batch) {
    for (int i = 0; i < problem.batch; ++i) {
      ranges_[i].resize(static_cast<std::size_t>(problem.request(i).q_len) * problem.heads);
    }
  }

  void add(const Tile& tile, int index) {
    const WarpgroupTile own = tiling_.warpgroup_tile(tile, index);
    ASSERT_LE(own.kv_blocks, tile.kv_blocks);
    const int walked = (own.kv_blocks * config_.keys) - (own.narrow ? config_.keys / 2 : 0);
    const int rows = std::min(tiling_.rows_of(tile.request), tile.first_row + tile.height);
    ASSERT_EQ(own.kv_blocks > 0, own.first_row < rows);
    for (int row = own.first_row; row < std::min(own.first_row + kWarpgroupTileRows, rows); ++row) {
      ASSERT_GT(own.kv_blocks, 0);
      const int head = tile.first_head + (row % tiling_.pack);
      ASSERT_EQ(tile.kv_head, head / problem_.group_size());
      const Range keys = tiling_.keys_of(tile, row);
      ASSERT_TRUE(keys.begin <= own.unmasked.begin && own.unmasked.end <= keys.end);
      ASSERT_TRUE(keys.size() == 0 ||
                  (tile.first_key <= keys.begin && keys.end <= tile.first_key + walked));
      ASSERT_TRUE(tile.partial_row < 0 || partial_rows_.insert(tile.partial_row + row).second);
      ranges_[tile.request_index].at((row / tiling_.pack * problem_.heads) + head).push_back(keys);
    }
  }

  void expect_each_key_once() {
    for (int i = 0; i < problem_.batch; ++i) {
      const Request request = problem_.request(i);
      for (int row = 0; row < request.q_len * problem_.heads; ++row) {
        std::vector<Range>& ranges = ranges_[i][row];
        ASSERT_FALSE(ranges.empty()) << "even a row that sees nothing must be written";
        std::erase_if(ranges, [](Range range) { return range.size() == 0; });
        std::ranges::sort(ranges, {}, &Range::begin);
        const Range wanted =
            problem_.band.keys(request.position(row / problem_.heads), request.kv_len);
        int next = wanted.begin;
        for (const Range range : ranges) {
          ASSERT_EQ(range.begin, next);
          next = range.end;
        }
        ASSERT_EQ(next - wanted.begin, wanted.size());
      }
    }
  }

 private:
  Config config_;
  AttentionProblem problem_;
  Tiling tiling_;
  std::vector<std::vector<std::vector<Range>>> ranges_;
  std::set<int> partial_rows_;
};

void expect_exact_cover(const Config& config, const AttentionProblem& problem) {
  const Schedule schedule = schedule_of(config, problem, kH100);
  Coverage coverage(config, problem, schedule.tiling);
  for (const Tile& tile : tiles_of(problem, schedule)) {
    for (int i = 0; i < config.warpgroup_tiles() * config.cluster; ++i) {
      coverage.add(tile,
                   warpgroup_tile_index(i / config.cluster, i % config.cluster, config.cluster));
    }
  }
  coverage.expect_each_key_once();
}

TEST(HopperSchedule, RandomLaunchesMeetEveryVisibleKeyOnce) {
  constexpr std::array kConfigs{
      Config{.dim = 64, .keys = 64, .consumers = 4}, Config{.dim = 96, .keys = 96, .consumers = 3},
      Config{.dim = 256, .keys = 64, .cluster = 2}, kPagedKernel,
      Config{.dim = 576, .value_dim = 512, .keys = 64, .transport = Transport::kPaged}};
  for (unsigned seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](std::initializer_list<int> values) {
      return std::data(values)[random() % values.size()];
    };
    const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
    const Config& config = kConfigs.at(seed % kConfigs.size());
    const int kv_heads = pick({1, 2, 8});
    Batch batch = paged_batch(kv_heads * pick({1, 2, 3, 4, 7, 16}), kv_heads);
    batch.shape.value_dim = config.value_dim;
    batch.shape.page_size = pick({1, 16, 48, 256});
    batch.shape.band = {.left = pick({Band::kOpen, Band::kOpen, 0, 127, 3000}),
                        .right = pick({Band::kOpen, 0, 0, 70})};
    batch.shape.batch_invariant = up_to(3) == 0;
    if (config.transport == Transport::kTma) batch.shape.layout = KvLayout::kPacked;
    batch.add(1, 1 + up_to(pick({0, 5, 600})), 1 + up_to(pick({100, 2000, 100000})));
    if (up_to(3) == 0) {
      AttentionProblem dense = batch.problem();
      dense.layout = KvLayout::kDense;
      dense.batch = pick({1, 3});
      expect_exact_cover(config, dense);
      continue;
    }
    for (int more = pick({0, 2, 20}); more > 0; --more) {
      batch.add(1, up_to(pick({1, 1, 4, 200})), up_to(pick({0, 300, 20000})));
    }
    expect_exact_cover(config, batch.problem());
  }
}

// A plan that outgrew its room would do no work. Full decode tiles whose queries straddle a KV
// block come closest, at the batch sizes that are split finely.
TEST(HopperSchedule, UniformBatchesFitTheirRoom) {
  for (const int q_len : {1, 16, 17, 33}) {
    for (const int kv_len : {257, 385, 1025, 2049}) {
      for (int requests = 1; requests < 100; ++requests) {
        for (const bool invariant : {false, true}) {
          Batch batch = paged_batch(32, 8);
          batch.shape.batch_invariant = invariant;
          batch.add(requests, q_len, kv_len);
          const AttentionProblem problem = batch.problem();
          ASSERT_GE(tiles_of(problem, schedule_of(kPagedKernel, problem, kH100)).size(),
                    8U * requests);
          ASSERT_FALSE(HasFailure()) << requests << " x " << q_len << " x " << kv_len;
        }
      }
    }
  }
}

// What the combine kernel gathers for a member's row must be that row, with each of its keys once.
TEST(HopperSchedule, MembersOfAPrefixMeetEveryKeyOnce) {
  for (const int keys : {3072, 16384}) {
    for (const int members : {2, 9, 70}) {
      Batch batch = paged_batch(32, 8);
      for (int i = 0; i < members; ++i) {
        batch.add(1, 2, 700);  // Shares nothing, and lies between the members.
        batch.add(1, 1 + (i % 3), keys + 3 + (i * i));
      }
      const AttentionProblem problem = batch.problem();
      const Schedule schedule = schedule_of(kPagedKernel, problem, kH100);
      const Tiling& tiling = schedule.tiling;
      ASSERT_LE(schedule.prefix_rule.least_keys, keys);  // Or no room is kept for it.
      const Prefix prefix{.keys = keys, .members = members, .queries = {2, problem.q_rows}};
      std::vector<Entry> entries = entries_of(problem);
      for (int i = 1; i < problem.batch; i += 2) {
        entries[i] = prefix.rest_of(entries[i].request, problem.batch);
      }
      entries.push_back(prefix.entry(1));
      const HostPlan plan(problem, schedule, entries);

      std::map<int, std::array<int, 4>> partials;  // Query, head, first key, last key + 1.
      for (const Tile& tile : plan.tiles(schedule)) {
        const int end = std::min(tile.first_row + tile.height, tiling.rows_of(tile.request));
        for (int row = tile.first_row; tile.partial_row >= 0 && row < end; ++row) {
          const Range seen = tiling.keys_of(tile, row);
          const int start = tile.request.kv_start;
          ASSERT_TRUE(partials
                          .try_emplace(tile.partial_row + row,
                                       std::array{tile.request.q_start + (row / 4),
                                                  tile.first_head + (row % 4), start + seen.begin,
                                                  start + seen.end})
                          .second);
        }
      }
      for (int i = 1; i < problem.batch; i += 2) {
        const PlannedRequest& member = plan.entries[i];
        for (int index = 0; index < member.request.q_len * 32; ++index) {
          const int group = index % 8;
          const int row = index / 8;
          int next = 0;
          for (const PartialRows rows :
               {PartialRows::of(tiling, plan.entries.back(), member.request, group, row),
                PartialRows::of(tiling, member, group, row)}) {
            for (int split = 0; split < rows.count; ++split) {
              const auto [query, head, begin, end] = partials.at(rows.at(split));
              ASSERT_EQ(query, member.request.q_start + (row / 4));
              ASSERT_EQ(head, (4 * group) + (row % 4));
              ASSERT_EQ(begin, next);
              next = end;
            }
          }
          ASSERT_EQ(next, problem.request(i).position(row / 4) + 1);
        }
      }
    }
  }
}

TEST(HopperSchedule, NoPrefixIsSharedWhereRowsWouldDiffer) {
  Batch batch = paged_batch(32, 8);
  batch.add(64, 1, 16384);
  const auto shares = [&](auto change) {
    AttentionProblem problem = batch.problem();
    change(problem);
    return schedule_of(kPagedKernel, problem, kH100).prefix_rule.is_on();
  };
  static float value = 1;
  EXPECT_TRUE(shares([](AttentionProblem& p) { p.softcap = 30; }));
  EXPECT_TRUE(shares([](AttentionProblem& p) { p.k_scale = {.data = &value, .head = 1}; }));
  EXPECT_FALSE(shares([](AttentionProblem& p) { p.k_scale = {.data = &value, .batch = 1}; }));
  EXPECT_FALSE(shares([](AttentionProblem& p) { p.alibi_slopes.data = &value; }));
  EXPECT_FALSE(shares([](AttentionProblem& p) { p.band.left = 4096; }));
  EXPECT_FALSE(shares([](AttentionProblem& p) { p.batch_invariant = true; }));
}

TEST(HopperSchedule, AnInvariantBatchPastTheLimitIsRefused) {
  Batch batch = paged_batch(64, 1);
  batch.shape.batch_invariant = true;
  batch.add(32768, 1, 30000);
  EXPECT_EQ(schedule_of(kPagedKernel, batch.problem(), kH100).partials.rows, kMostPartialRows);
  batch.add(1, 1, 30000);
  EXPECT_THROW(schedule_of(kPagedKernel, batch.problem(), kH100), InvalidArgument);
}

TEST(HopperSchedule, OneLongRequestFillsTheCardInOneRound) {
  Batch batch = paged_batch(32, 8);
  batch.add(1, 1, 131072);
  const AttentionProblem problem = batch.problem();
  EXPECT_EQ(tiles_of(problem, schedule_of(kPagedKernel, problem, kH100)).size(), 128);
}

TEST(HopperSchedule, NoSplitOfAnUnevenBatchOutlastsAFairPart) {
  Batch batch = paged_batch(16, 4);
  batch.add(13, 1, 3600);
  batch.add(34, 1, 1100);
  const AttentionProblem problem = batch.problem();
  const std::vector<Tile> tiles = tiles_of(problem, schedule_of(kPagedKernel, problem, kH100));
  int kv_blocks = 0;
  for (const Tile& tile : tiles) kv_blocks += tile.kv_blocks;
  EXPECT_LE(std::ranges::max(tiles, {}, &Tile::kv_blocks).kv_blocks, kv_blocks / kH100.processors);
}

TEST(HopperSchedule, DecodeIsBlendedEvenlyWithPrefill) {
  Batch batch = paged_batch(32, 8);
  batch.add(63, 1, 4096);
  batch.add(1, 2048, 8192);
  const AttentionProblem problem = batch.problem();
  const std::vector<Tile> tiles = tiles_of(problem, schedule_of(kPagedKernel, problem, kH100));
  const auto decodes = [](const Tile& tile) { return tile.request.q_len == 1; };
  EXPECT_NEAR(static_cast<double>(std::count_if(tiles.begin(), tiles.begin() + 132, decodes)), 65,
              2);
}

TEST(HopperSchedule, AnInvariantSplitIgnoresTheOtherRequests) {
  const auto splits_of_first = [](int others) {
    Batch batch = paged_batch(32, 8);
    batch.shape.batch_invariant = true;
    batch.add(1, 1, 8192);
    batch.add(others, 3, 50000);
    const AttentionProblem problem = batch.problem();
    std::set<int> starts;
    for (const Tile& tile : tiles_of(problem, schedule_of(kPagedKernel, problem, kH100))) {
      if (tile.request_index == 0) starts.insert(tile.keys.begin);
    }
    return starts;
  };
  EXPECT_GT(splits_of_first(0).size(), 1);
  EXPECT_EQ(splits_of_first(0), splits_of_first(63));
}

TEST(HopperSchedule, TheDefaultWorkspaceStaysUnder56MiB) {
  for (const int value_dim : {64, 128, 256, 432, 512}) {
    Batch batch = paged_batch(128, 8);
    batch.shape.value_dim = value_dim;
    batch.add(1000, 512, 1 << 20);
    const AttentionProblem problem = batch.problem();
    const Config config{.dim = value_dim, .transport = Transport::kPaged};
    const Schedule schedule = schedule_of(config, problem, kH100);
    EXPECT_LE(schedule.partial_bytes(value_dim + 2), 56 << 20);
    EXPECT_LE(schedule.plan_bytes(problem), 73 * problem.batch);
    EXPECT_EQ(schedule.plan_bytes(problem) % 128, 0);
  }
}

TEST(HopperSchedule, DealingHandsOutEveryIndexOnce) {
  std::vector<int> all(35);
  std::iota(all.begin(), all.end(), 0);
  for (const int sorted_groups : {0, 5}) {
    const TileOrder order{.tiles = 7, .groups = 5, .sorted_groups = sorted_groups};
    std::vector<int> indices;
    for (int round = 0; round < 5; ++round) {
      for (int worker = 0; worker < 7; ++worker) indices.push_back(order.dealt(round, worker, 7));
    }
    EXPECT_TRUE(std::ranges::is_permutation(indices, all));
    EXPECT_EQ(std::ranges::is_sorted(indices), sorted_groups == 0);
  }
}

TEST(HopperSchedule, RotationHandsOutEveryItemOnceAndMovesOn) {
  std::set<int> items;
  std::set<int> places_of_first;
  for (int round = 0; round < 6; ++round) {
    for (int worker = 0; worker < 6; ++worker) items.insert(dealt_in_rotation(round, worker, 6));
    places_of_first.insert(dealt_in_rotation(round, 0, 6) % 6);
  }
  EXPECT_EQ(items.size(), 36);
  EXPECT_EQ(*items.rbegin(), 35);
  EXPECT_EQ(places_of_first.size(), 6);
  EXPECT_EQ(dealt_in_rotation(0, 4, 6), 4) << "a worker drafts that item itself";
}

TEST(HopperSchedule, ACausalRequestStartsWithItsLowTile) {
  Batch batch = paged_batch(1, 1);
  batch.add(1, 1024, 1024);
  const Config config{.dim = 128, .keys = 64, .consumers = 3};
  const AttentionProblem problem = batch.problem();
  int kv_blocks = 0;
  for (const Tile& tile : tiles_of(problem, schedule_of(config, problem, kH100)))
    kv_blocks += tile.kv_blocks;
  EXPECT_EQ(kv_blocks, 1 + 4 + 7 + 10 + 13 + 16);
}

TEST(Divisor, IsExactBesideEveryKindOfMultiple) {
  constexpr int kLargest = 0x7FFFFFFF;
  for (const int value : {1, 2, 3, 7, 48, 96, 127, 128, 641, 65537, 1 << 30, kLargest}) {
    const Divisor divisor(value);
    const int last_multiple = kLargest / value * value;
    for (const int n : {0, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      EXPECT_EQ(n / divisor, n / value) << n << " / " << value;
      EXPECT_EQ(n % divisor, n % value) << n << " % " << value;
    }
  }
}

TEST(Fragment, BitsMarkTheValuesLeftOfAColumn) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int column = -3; column < 140; ++column) {
      for (int i = 0; i < 32; ++i) {
        ASSERT_EQ((values_left_of(lane, column) >> i) & 1U, fragment_column(lane, i) < column);
      }
    }
  }
}

TEST(SharedTile, ShiftingAnAddressAgreesWithTheSwizzle) {
  using Tile = SharedTile<64, 256>;
  for (int row = 0; row < 64; ++row) {
    for (int column = 0; column < 256; column += 8) {
      ASSERT_EQ(Tile::shifted(Tile::offset(row, column % 16), column / 16 * 16),
                Tile::offset(row, column));
    }
  }
}

}  // namespace
}  // namespace tilewright::cuda::schedule
