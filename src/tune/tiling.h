// An operator's tiling, as tuning files record it.
#pragma once

#include "core/operator.h"
#include "tilewright/tuning.h"

namespace tilewright::tune {

inline Tiling tiling_of(const OperatorInfo& info) {
  return {.rows = info.tile_rows,
          .columns = info.tile_columns,
          .depth = info.tile_depth,
          .band = info.band,
          .splits = info.splits,
          .stages = info.stages};
}

}  // namespace tilewright::tune
