#include "ops/gemm/packed/formats.h"

#include <cstddef>

#include "core/reject.h"

namespace tilewright {

using enum DType;

std::string_view name_of(WeightFormat format) {
  const auto index = static_cast<std::size_t>(format);
  if (index >= kFormatNames.size())
    reject("format is ", index, ", but must be one of the enumerators");
  return kFormatNames[index];
}

DType scale_type_of(WeightFormat format, const Argument& scales) {
  if (format == WeightFormat::kInt4) {
    scales.require_type(
        std::array{kFloat16, kBFloat16, kFloat32, kFloat64, kFloat8E4M3, kFloat8E5M2, kFloat8E8M0},
        ", for int4");
    return scales.dtype();
  }
  const bool is_mx = format == WeightFormat::kMxfp4;
  const DType meaning = is_mx ? kFloat8E8M0 : kFloat8E4M3;
  scales.require_type(std::array{meaning, kUInt8}, is_mx ? ", for mxfp4" : ", for nvfp4");
  return meaning;
}

int group_size_of(WeightFormat format, const Argument& scales, int k, int groups) {
  const std::string_view name = name_of(format);
  const auto fits = [&](int size) { return std::int64_t{groups} * size == k; };
  if (format == WeightFormat::kInt4) {
    for (const int size : {32, 64, 128}) {
      if (fits(size)) return size;
    }
    if (groups == 1 && k > 0) return k;
  } else if (const int size = format == WeightFormat::kMxfp4 ? 32 : 16; fits(size)) {
    return size;
  }
  constexpr std::array kSizes{"32, 64, 128 or K", "32", "16"};
  reject(scales.name(), " has shape ", shape_of(scales.view()), ", with ", groups,
         " groups along K = ", k, ", but a group of ", name, " must hold ",
         kSizes.at(static_cast<std::size_t>(format)), " weights");
}

void require_format(WeightFormat format, WeightFormat owner, const char* tensor) {
  if (format != owner) {
    reject(tensor, " is given, but must be left out for ", name_of(format), ": only ",
           name_of(owner), " has it");
  }
}

void require_global_scale(const Argument& scale, const Argument& codes) {
  scale.require_type(std::array{kFloat32});
  bool broadcasts = scale.rank() < codes.rank();
  for (int back = 0; back < scale.rank(); ++back) {
    const int size = scale.size_from_end(back);
    broadcasts &= size == 1 || size == codes.size_from_end(back + 1);
  }
  if (!broadcasts) {
    reject(scale.name(), " has shape ", shape_of(scale.view()), ", but must broadcast to ",
           codes.rank() == 3 ? "[E,N] = " : "[N] = ",
           Extents{shape_of(codes.view()).values.first(codes.rank() - 1)});
  }
}

}  // namespace tilewright
