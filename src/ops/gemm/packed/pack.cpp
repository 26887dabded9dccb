// Packs weights on the host. python/tilewright/_packing.py makes the same bytes on any device.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/argument.h"
#include "core/overlap.h"
#include "core/reject.h"
#include "ops/gemm/packed/formats.h"
#include "ops/gemm/packed/layout.h"
#include "tilewright/packed_weights.h"

namespace tilewright {
namespace {

using enum DType;

constexpr std::size_t kAlignment = 16;

/// Validated arguments.
struct Source {
  int experts = 0, rows = 0, k = 0, group = 0;
  Matrix codes, scales, zeros, global_scale;
  Matrix g_idx;  ///< By (expert, k), in its row and column.
};

Matrix groups_of_k(const Argument& g_idx, const Source& source, bool has_experts) {
  g_idx.require_type(std::array{kInt32, kInt64});
  if (has_experts && g_idx.rank() == 2) {
    g_idx.require_shape({source.experts, source.k}, "[E,K]");
  } else {
    g_idx.require_shape({source.k}, "[K]");
  }
  return g_idx.matrix();
}

Source validate(const PackArguments& arguments, const Call& call) {
  const Argument& codes = call.first();
  const Argument scales = call.input("scales", arguments.scales);
  if (codes.view().device != Device::cpu())
    reject("codes is on device ", codes.view().device, ", but must be in host memory");
  if ((codes.rank() != 2 && codes.rank() != 3) || codes.size_from_end(0) > kMaxLength / 2) {
    reject("codes has shape ", shape_of(codes.view()), ", but must be [N,K/2] or [E,N,K/2], with K",
           " at most ", kMaxLength);
  }
  codes.require_type(std::array{kUInt8});
  Source source{.experts = codes.size_from_end(2),
                .rows = codes.size_from_end(1),
                .k = 2 * codes.size_from_end(0),
                .codes = codes.matrix(),
                .scales = scales.matrix()};
  const int groups = scales.size_from_end(0);
  if (codes.rank() == 3) {
    scales.require_shape({source.experts, source.rows, groups}, "[E,N,K/G]");
  } else {
    scales.require_shape({source.rows, groups}, "[N,K/G]");
  }
  source.group = group_size_of(arguments.format, scales, source.k, groups);
  // Plain bytes might be anything, but e8m0 is commonly held that way.
  if (scale_type_of(arguments.format, scales) == kFloat8E4M3)
    scales.require_type(std::array{kFloat8E4M3}, ", for nvfp4");

  if (arguments.zeros) {
    require_format(arguments.format, WeightFormat::kInt4, "zeros");
    const Argument zeros = call.input("zeros", *arguments.zeros);
    zeros.require_shape_of(scales);
    zeros.require_type(std::array{kUInt8});
    source.zeros = zeros.matrix();
  }
  const float* number = std::get_if<float>(&arguments.global_scale);
  if (number == nullptr || finite_float("global_scale", *number) != 1)
    require_format(arguments.format, WeightFormat::kNvfp4, "global_scale");
  if (number == nullptr) {
    const Argument scale = call.input("global_scale", std::get<TensorView>(arguments.global_scale));
    require_global_scale(scale, codes);
    source.global_scale = scale.matrix();
  }
  if (arguments.g_idx)
    source.g_idx = groups_of_k(call.input("g_idx", *arguments.g_idx), source, codes.rank() == 3);
  return source;
}

/// Places the packed tensors one after another, from the address `base`.
struct Plan {
  Plan(const PackArguments& arguments, const Source& source, std::uintptr_t base) {
    const auto place = [&](TensorView view, DType dtype) {
      view.data = reinterpret_cast<void*>(base + bytes);
      view.dtype = dtype;
      std::int64_t count = 1;
      for (int axis = view.rank - 1; axis >= 0; --axis) {
        view.strides[axis] = count;
        if (__builtin_mul_overflow(count, view.shape[axis], &count) || count > kMostElements)
          reject("codes has shape ", shape_of(arguments.codes), ", which is too large to pack");
      }
      bytes += round_up<std::size_t>(count * size_of(dtype), kAlignment);
      return view;
    };
    const int last = arguments.codes.rank - 1;
    TensorView codes = arguments.codes;
    codes.shape[last] = packed_row_bytes(source.k);
    const TensorView scales = arguments.scales.transposed(last - 1, last);
    const bool is_int4 = arguments.format == WeightFormat::kInt4;
    weights = {.format = arguments.format,
               .k = source.k,
               .codes = place(codes, kUInt8),
               .scales = place(scales, is_int4 ? scales.dtype : kUInt8)};
    if (arguments.zeros) weights.zeros = place(scales, kUInt8);
    if (const auto* tensor = std::get_if<TensorView>(&arguments.global_scale)) {
      weights.global_scale = place(*tensor, kFloat32);
    } else if (std::get<float>(arguments.global_scale) != 1) {
      weights.global_scale = place({}, kFloat32);
    }
    if (arguments.g_idx) weights.order = place(*arguments.g_idx, kInt32);
  }

  static constexpr std::int64_t kMostElements = std::int64_t{1} << 56;

  PackedWeights weights;
  std::size_t bytes = 0;
};

/// An expert's values of k, sorted stably by group.
std::vector<std::int32_t> order_of(const Source& source, int expert) {
  std::vector<std::int32_t> order(source.k);
  std::iota(order.begin(), order.end(), 0);
  if (source.g_idx.data == nullptr) return order;
  const Indices groups{.data = source.g_idx.data,
                       .row = source.g_idx.row,
                       .column = source.g_idx.column,
                       .wide = source.g_idx.dtype == kInt64};
  const auto group_of = [&](int k) { return groups.at(expert, k); };
  std::ranges::stable_sort(order, {}, group_of);
  for (int k = 0; k < source.k; ++k) {
    if (group_of(order[k]) != k / source.group) {
      reject("g_idx must name each of the ", source.k / source.group, " groups ", source.group,
             " times, but does not");
    }
  }
  return order;
}

void pack_row(const std::uint8_t* from, std::int64_t stride, std::span<const std::int32_t> order,
              std::uint32_t* to) {
  const int depth = static_cast<int>(order.size());
  for (int word = 0; word < round_up(depth, kChunkCodes) / kWordCodes; ++word) {
    to[word] = 0;
    for (int nibble = 0; nibble < kWordCodes; ++nibble) {
      const int k = k_of_nibble(word, nibble);
      if (k >= depth) continue;
      const unsigned code = (from[order[k] / 2 * stride] >> (4 * (order[k] % 2))) & 15U;
      to[word] |= code << (4 * nibble);
    }
  }
}

/// Fills a contiguous tensor from `from`, by (batch, row, column).
void copy(const Matrix& from, const TensorView& to) {
  const Argument shape("", to, Purpose::kRun);
  const int size = size_of(to.dtype);
  auto* next = static_cast<std::byte*>(to.data);
  for (int batch = 0; batch < shape.size_from_end(2); ++batch) {
    for (int row = 0; row < shape.size_from_end(1); ++row) {
      for (int column = 0; column < shape.size_from_end(0); ++column, next += size) {
        const std::int64_t offset = from.offset(batch, row, column) * size;
        std::memcpy(next, static_cast<const std::byte*>(from.data) + offset, size);
      }
    }
  }
}

void require_room(std::span<std::byte> memory, std::size_t bytes, const PackArguments& arguments) {
  if (memory.size() < bytes)
    reject("memory has ", memory.size(), " bytes, but must have packed_size = ", bytes);
  if (reinterpret_cast<std::uintptr_t>(memory.data()) % kAlignment != 0)
    reject("memory is at address ", memory.data(), ", but must be aligned to 16 bytes");
  const auto used =
      TensorView::contiguous(memory.data(), kUInt8, {static_cast<std::int64_t>(bytes)});
  for (const TensorView* input :
       {&arguments.codes, &arguments.scales, arguments.zeros ? &*arguments.zeros : nullptr,
        arguments.g_idx ? &*arguments.g_idx : nullptr,
        std::get_if<TensorView>(&arguments.global_scale)}) {
    if (input != nullptr && overlap(used, *input))
      reject("memory overlaps a tensor that is to be packed, but must be apart from them all");
  }
}

}  // namespace

std::size_t packed_size(const PackArguments& arguments) {
  const Source source = validate(arguments, Call("codes", arguments.codes, Purpose::kDiscovery));
  return Plan(arguments, source, 0).bytes;
}

PackedWeights pack_weights(const PackArguments& arguments, std::span<std::byte> memory) {
  const Source source = validate(arguments, Call("codes", arguments.codes, Purpose::kRun));
  const Plan plan(arguments, source, reinterpret_cast<std::uintptr_t>(memory.data()));
  require_room(memory, plan.bytes, arguments);
  PackedWeights weights = plan.weights;

  // These come first, as a wrong g_idx must leave the memory as it was.
  const bool by_expert = arguments.g_idx && arguments.g_idx->rank == 2;
  std::vector<std::vector<std::int32_t>> orders(by_expert ? source.experts : 1);
  for (int i = 0; i < std::ssize(orders); ++i) orders[i] = order_of(source, i);
  if (std::ranges::all_of(orders, std::ranges::is_sorted)) weights.order.reset();
  if (weights.order) {
    auto* next = static_cast<std::int32_t*>(weights.order->data);
    for (const auto& order : orders) next = std::ranges::copy(order, next).out;
  }

  auto* words = static_cast<std::uint32_t*>(weights.codes.data);
  for (int expert = 0; expert < source.experts && source.k > 0; ++expert) {
    for (int row = 0; row < source.rows; ++row, words += packed_row_bytes(source.k) / 4) {
      const auto* codes = static_cast<const std::uint8_t*>(source.codes.data);
      pack_row(codes + source.codes.offset(expert, row, 0), source.codes.column,
               orders[by_expert ? expert : 0], words);
    }
  }
  copy(transposed(source.scales), weights.scales);
  if (weights.zeros) copy(transposed(source.zeros), *weights.zeros);
  if (const float* number = std::get_if<float>(&arguments.global_scale); number == nullptr) {
    copy(source.global_scale, weights.global_scale.value_or(TensorView{}));
  } else if (weights.global_scale) {
    *static_cast<float*>(weights.global_scale->data) = *number;
  }
  return weights;
}

}  // namespace tilewright
