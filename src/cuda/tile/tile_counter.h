// The words in a workspace through which workers take their tiles. tile_counter.cuh uses them.
#pragma once

#include <cstdint>

namespace tilewright::cuda {

struct TileCounterWords {
  std::uint64_t open = 0;  ///< A flag: the two counts have been cleared.
  int taken = 0;
  int finished = 0;  ///< Workers.
};

}  // namespace tilewright::cuda
