// The rules of each 4-bit format, which hold for a checkpoint's tensors and for packed ones alike.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/argument.h"
#include "tilewright/packed_weights.h"

namespace tilewright {

/// By WeightFormat, as Python spells them.
inline constexpr std::array<std::string_view, 3> kFormatNames{"int4", "mxfp4", "nvfp4"};

inline std::span<const std::string_view> names_of(WeightFormat /*any*/) { return kFormatNames; }

/// Throws for a number that is no format.
std::string_view name_of(WeightFormat format);

/// What the scales' bits mean: those of mxfp4 and nvfp4 may be held as uint8.
DType scale_type_of(WeightFormat format, const Argument& scales);

/// G, for `groups` scales along K. Throws unless the format has such groups.
int group_size_of(WeightFormat format, const Argument& scales, int k, int groups);

/// For a tensor that only one format has.
void require_format(WeightFormat format, WeightFormat owner, const char* tensor);

/// fp32 values that broadcast to the rows of `codes`: [N] or [E,N].
void require_global_scale(const Argument& scale, const Argument& codes);

}  // namespace tilewright
