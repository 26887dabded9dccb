// A GPU at its power limit runs a burst up to 15% faster than steady work, which is more than the
// gaps between good kernels. So times count only within a round, where the entrants take turns, in
// short laps and in alternating order. Each round is longer than the last, and has fewer entrants.
#include "tune/race.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

namespace tilewright::tune {
namespace {

/// An operator is timed if its estimate is within this factor of the best. The cost model's first
/// few choices get a wider factor.
constexpr double kPruningFactor = 1.6;
constexpr std::size_t kFavourites = 10;
constexpr double kFavouritesFactor = 4;

struct Round {
  double microseconds;  ///< For each entrant.
  int passes;           ///< The laps that this time is cut into.
  int least_passes;     ///< Even if a launch takes longer than that.
};

/// A round that eliminates entrants.
struct Heat {
  Round round;
  double margin;       ///< Entrants go on if they are within this factor of the leader,
  std::size_t places;  ///< and among the first so many.
};

constexpr std::array<Heat, 2> kHeats{{
    {.round = {.microseconds = 900, .passes = 3, .least_passes = 2}, .margin = 1.15, .places = 8},
    {.round = {.microseconds = 5000, .passes = 5, .least_passes = 3}, .margin = 1.04, .places = 4},
}};

/// One launch each tells how long a lap must be, and finds the hopeless. It is a noisy measure.
constexpr Round kProbe{.microseconds = 0, .passes = 1, .least_passes = 1};
constexpr double kProbeMargin = 2;
constexpr double kProbeNoise = 300;  // Microseconds.

/// A launch of this many microseconds is its own warm-up, and its probe is as good as a heat.
constexpr double kLongLaunch = 100'000;

constexpr Round kWarmUp{.microseconds = 15000, .passes = 1, .least_passes = 1};
constexpr int kFinalPasses = 8;  // Even, so each entrant runs as often before another as after it.
constexpr int kLeastFinalPasses = 4;
constexpr int kLongestLap = 1024;  // Launches. A graph takes time to build.

/// The default stays, unless another is faster by this factor, and ahead this share of the time.
constexpr double kClearGain = 1.005;
constexpr double kClearShare = 0.75;

struct Runner : Entrant {
  explicit Runner(std::function<void()> timed) { launch = std::move(timed); }
  explicit Runner(Entrant entrant) : Entrant(std::move(entrant)) {}

  std::vector<double> laps;  ///< Microseconds a launch, in each pass of its last round.
  bool checked = false;
};

double time_of(const Runner* runner) { return runner->measurement.microseconds; }

/// `splits` is only a limit. Where it does not bind, two operators launch the same work, and would
/// crowd real rivals out of the later rounds.
bool repeats(const Measurement& later, const Measurement& earlier) {
  Tiling tiling = later.tiling;
  tiling.splits = earlier.tiling.splits;
  return later.tiling != earlier.tiling && tiling == earlier.tiling &&
         later.estimate == earlier.estimate;
}

/// How often the runner beat its rival. It counts pairs of passes, since one in each order cancel a
/// steady drift of the clock.
double share_ahead(const Runner& runner, const Runner& rival) {
  std::vector<double> leads((runner.laps.size() + 1) / 2);
  for (std::size_t pass = 0; pass < runner.laps.size(); ++pass) {
    leads[pass / 2] += rival.laps[pass] - runner.laps[pass];
  }
  const double ahead = std::ranges::count_if(leads, [](double lead) { return lead > 0; });
  return ahead / std::ssize(leads);
}

class Race {
 public:
  Race(std::vector<Entrant> entrants, const SearchOptions& options, const Stopwatch& stopwatch)
      : options_(&options), stopwatch_(&stopwatch) {
    runners_.reserve(entrants.size());
    for (Entrant& entrant : entrants) runners_.emplace_back(std::move(entrant));
  }

  SearchResult run(const std::function<void()>& peer_launch) {
    admit();
    if (field_.empty()) return result(nullptr, 0);
    warm_up();
    time_round(kProbe, field_);
    if (options_->effort == Effort::kPruned) run_heats();

    Runner peer(peer_launch);
    std::vector<Runner*> finalists = field_;
    if (peer_launch) {
      time_round(kProbe, {&peer});
      finalists.push_back(&peer);
    }
    time_round({.microseconds = 1000 * options_->final_milliseconds,
                .passes = kFinalPasses,
                .least_passes = kLeastFinalPasses},
               finalists);
    return result(winner(), time_of(&peer));
  }

 private:
  Runner* default_runner() { return &runners_.front(); }

  bool is_right(Runner* runner) const {
    Measurement& measurement = runner->measurement;
    if (!std::exchange(runner->checked, true) && options_->is_right) {
      measurement.wrong = !options_->is_right(measurement.operator_name);
    }
    return !measurement.wrong;
  }

  /// Fills the field. It prunes against the cheapest operator whose result is right, so that the
  /// field always holds a right one.
  void admit() {
    const Effort effort = options_->effort;
    for (Runner& runner : runners_) {
      if (field_.empty() || effort == Effort::kExhaustive || runner.never_run) {
        if (is_right(&runner)) field_.push_back(&runner);
      } else {
        const double factor = field_.size() < kFavourites ? kFavouritesFactor : kPruningFactor;
        const double limit = factor * field_.front()->measurement.estimate;
        const bool is_new = std::ranges::none_of(field_, [&](const Runner* other) {
          return repeats(runner.measurement, other->measurement);
        });
        if (is_new && runner.measurement.estimate <= limit) field_.push_back(&runner);
      }
      if (effort == Effort::kDefaultOnly) return;
    }
  }

  /// Loads every kernel, and then brings the device to its working clock.
  void warm_up() {
    if (!options_->warm_up) return;
    Runner pacer(field_.front()->launch);
    time_round(kProbe, {&pacer});
    if (time_of(&pacer) >= kLongLaunch) return;
    for (const Runner* runner : field_) runner->launch();
    time_round(kWarmUp, {&pacer});
  }

  void run_heats() {
    keep_within((kProbeMargin * time_of(leader())) + kProbeNoise, field_.size());
    for (const Heat& heat : kHeats) {
      if (field_.size() == 1) return;
      if (time_of(leader()) < kLongLaunch) time_round(heat.round, field_);
      keep_within(heat.margin * time_of(leader()), heat.places);
    }
  }

  /// Sorts the field, and takes out wrong ones until the first is right.
  Runner* leader() {
    std::ranges::stable_sort(field_, {}, time_of);
    while (!is_right(field_.front())) field_.erase(field_.begin());
    return field_.front();
  }

  /// The field is sorted. The default always goes on, as the winner must beat it.
  void keep_within(double microseconds, std::size_t places) {
    std::vector<Runner*> kept;
    for (Runner* runner : field_) {
      if (runner == default_runner() || (time_of(runner) <= microseconds && kept.size() < places)) {
        kept.push_back(runner);
      }
    }
    field_ = std::move(kept);
  }

  /// The launches that fill a round, by a runner's last time.
  [[nodiscard]] int launches_in(const Round& round, const Runner* runner) const {
    const double wanted = time_of(runner) > 0 ? std::ceil(round.microseconds / time_of(runner)) : 1;
    return static_cast<int>(
        std::min<double>(std::max<double>(wanted, round.least_passes), options_->most_launches));
  }

  void time_round(const Round& round, std::vector<Runner*> runners) {
    const int most = launches_in(round, std::ranges::min(runners, {}, time_of));
    const int passes = std::max(std::min(round.passes, most), most / kLongestLap);
    for (Runner* runner : runners) runner->laps.clear();

    std::vector<Lap> laps;
    laps.reserve(runners.size());
    for (const Runner* runner : runners) {
      laps.push_back({runner->launch, std::max(launches_in(round, runner) / passes, 1)});
    }
    for (int pass = 0; pass < passes; ++pass) {
      const std::vector<double> times = (*stopwatch_)(laps);
      for (std::size_t i = 0; i < runners.size(); ++i) runners[i]->laps.push_back(times[i]);
      std::ranges::reverse(runners);
      std::ranges::reverse(laps);
    }

    for (std::size_t i = 0; i < runners.size(); ++i) {
      Measurement& measurement = runners[i]->measurement;
      measurement.rounds += 1;
      measurement.launches = passes * laps[i].launches;
      measurement.microseconds = median(runners[i]->laps);
    }
    for (Runner* runner : runners) {
      runner->measurement.default_microseconds = time_of(default_runner());
    }
  }

  Runner* winner() {
    Runner* const fastest = leader();
    Runner* const holder = default_runner();
    if (holder->measurement.wrong) return fastest;
    const bool is_clear = kClearGain * time_of(fastest) < time_of(holder) &&
                          share_ahead(*fastest, *holder) >= kClearShare;
    return is_clear ? fastest : holder;
  }

  SearchResult result(const Runner* winner, double peer_microseconds) const {
    SearchResult result{.peer_microseconds = peer_microseconds};
    for (const Runner& runner : runners_) {
      if (&runner == winner) result.winner = result.measurements.size();
      result.measurements.push_back(runner.measurement);
    }
    return result;
  }

  const SearchOptions* options_;
  const Stopwatch* stopwatch_;
  std::vector<Runner> runners_;
  std::vector<Runner*> field_;  ///< Those still in the race.
};

}  // namespace

SearchResult race(std::vector<Entrant> entrants, const std::function<void()>& peer,
                  const SearchOptions& options, const Stopwatch& stopwatch) {
  return Race(std::move(entrants), options, stopwatch).run(peer);
}

}  // namespace tilewright::tune
