#include "ops/gemm/packed/argument.h"

#include <array>
#include <bit>
#include <cstdint>

#include "core/overlap.h"
#include "core/reject.h"
#include "ops/gemm/packed/formats.h"

namespace tilewright {
namespace {

using enum DType;

constexpr const char* kAsPacked = ", as pack_weights leaves it";

/// Its last dimension is contiguous.
Matrix dense_rows(const Argument& tensor) {
  const Matrix matrix = tensor.matrix();
  if (tensor.size_from_end(0) > 1 && matrix.column != 1 && !is_empty(tensor.view())) {
    reject(tensor.name(), " has strides ", strides_of(tensor.view()), ", but the last must be 1",
           kAsPacked);
  }
  return matrix;
}

/// [rows, columns], after any E that the codes have.
void require_matrices(const Argument& tensor, const Argument& codes, int rows, int columns,
                      const char* layout) {
  if (codes.rank() == 3) {
    tensor.require_shape({codes.size(0), rows, columns}, layout);
  } else {
    tensor.require_shape({rows, columns}, layout);
  }
}

Packing packing_of(const Call& call, const WeightNames& names, const PackedWeights& weights,
                   const Argument& codes) {
  const int k = static_cast<int>(weights.k);
  const Argument scales = call.input(names.scales, weights.scales);
  const int groups = scales.size_from_end(1);
  require_matrices(scales, codes, groups, codes.size_from_end(1),
                   codes.rank() == 3 ? "[E,K/G,N]" : "[K/G,N]");
  const unsigned group = group_size_of(weights.format, scales, k, groups);
  const Matrix by_group = dense_rows(scales);
  Packing packing{.scales = by_group.data,
                  .scale_batch = by_group.batch,
                  .scale_group = by_group.row,
                  .format = weights.format,
                  .scale_dtype = scale_type_of(weights.format, scales)};
  if (groups > 1 || weights.format != WeightFormat::kInt4) {
    packing.group_shift = static_cast<std::uint8_t>(std::countr_zero(group));
  }

  if (weights.zeros) {
    require_format(weights.format, WeightFormat::kInt4, names.zeros);
    const Argument zeros = call.input(names.zeros, *weights.zeros);
    zeros.require_shape_of(scales);
    zeros.require_type(std::array{kUInt8});
    const Matrix matrix = dense_rows(zeros);
    if ((matrix.batch != by_group.batch || matrix.row != by_group.row) && !is_empty(zeros.view())) {
      reject(names.zeros, " has strides ", strides_of(zeros.view()), ", but must have ",
             strides_of(scales.view()), ", as ", names.scales, " has");
    }
    packing.zeros = static_cast<const std::uint8_t*>(matrix.data);
  }
  if (weights.global_scale) {
    require_format(weights.format, WeightFormat::kNvfp4, names.global_scale);
    const Argument scale = call.input(names.global_scale, *weights.global_scale);
    require_global_scale(scale, codes);
    const Matrix matrix = dense_rows(scale);
    packing.global_scale = static_cast<const float*>(matrix.data);
    packing.global_batch = matrix.row;
    packing.global_by_column = matrix.column != 0;
  }
  if (weights.order) {
    const Argument order = call.input(names.order, *weights.order);
    if (codes.rank() == 3 && order.rank() == 2) {
      order.require_shape({codes.size(0), k}, "[E,K]");
    } else {
      order.require_shape({k}, "[K]");
    }
    order.require_type(std::array{kInt32});
    const Matrix matrix = dense_rows(order);
    packing.order = static_cast<const std::int32_t*>(matrix.data);
    packing.order_batch = matrix.row;
  }
  return packing;
}

}  // namespace

Argument WeightsArgument::read(const Call& call, const WeightNames& names, const TensorView& plain,
                               const PackedWeights& weights) {
  if (plain.rank != 0 || plain.data != nullptr)
    reject(names.whole, " is given both as a tensor and packed, but only one may be");
  if (weights.k < 0 || weights.k > kMaxLength)
    reject(names.whole, " has K = ", weights.k, ", but must have one from 0 to ", kMaxLength);
  const Argument codes = call.input(names.codes, weights.codes);
  codes.require_type(std::array{kUInt8}, kAsPacked);
  require_matrices(codes, codes, codes.size_from_end(1),
                   packed_row_bytes(static_cast<int>(weights.k)),
                   codes.rank() == 3 ? "[E,N,16 ceil(K/32)]" : "[N,16 ceil(K/32)]");
  Packed& packed = packed_.emplace(
      Packed{.shape = {.dtype = kUInt8, .rank = codes.rank(), .shape = weights.codes.shape},
             .codes = dense_rows(codes),
             .packing = packing_of(call, names, weights, codes)});
  packed.shape.shape[codes.rank() - 1] = weights.k;
  return {names.whole, packed.shape, Purpose::kDiscovery};
}

}  // namespace tilewright
