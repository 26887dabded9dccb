// Finds the fastest of some launches, in rounds of elimination. It knows no problem or device.
#pragma once

#include <functional>
#include <vector>

#include "tilewright/tuning.h"
#include "tune/stopwatch.h"

namespace tilewright::tune {

struct Entrant {
  Measurement measurement;  ///< With its name, tiling and estimate filled in.
  std::function<void()> launch;
  bool never_run = false;  ///< Its estimate is a guess, and it is not launched until it is checked.
};

/// `entrants` come by rising estimate, with those that have never run last, and there is at least
/// one. `peer` may be empty.
SearchResult race(std::vector<Entrant> entrants, const std::function<void()>& peer,
                  const SearchOptions& options, const Stopwatch& stopwatch);

}  // namespace tilewright::tune
