#include "python/outputs.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "core/host_device.h"
#include "python/reader.h"

namespace tilewright::python {
namespace {

/// Axes, from the outermost in memory to the innermost.
using Order = std::array<int, TensorView::kMaxRank>;

constexpr Order kRowMajor{0, 1, 2, 3};

Order order_of(const TensorView& view) {
  // A dimension that is broadcast, or has one element, says nothing about order: it stays put.
  const auto moves = [&](int axis) { return view.shape[axis] > 1 && view.strides[axis] != 0; };
  Order order = kRowMajor;
  for (int outer = 0; outer < view.rank; ++outer) {
    for (int inner = outer + 1; inner < view.rank; ++inner) {
      if (moves(outer) && moves(inner) && view.strides[order[outer]] < view.strides[order[inner]]) {
        std::swap(order[outer], order[inner]);
      }
    }
  }
  return order;
}

TensorView packed(TensorView view, const Order& order) {
  // Unsigned, since a broadcast shape may be vast. torch then refuses to allocate it.
  std::uint64_t step = 1;
  for (int place = view.rank - 1; place >= 0; --place) {
    view.strides[order[place]] = static_cast<std::int64_t>(step);
    step *= std::max<std::int64_t>(view.shape[order[place]], 1);
  }
  view.data = nullptr;
  return view;
}

/// fp8 is too coarse to be an output unless that is asked for, and int8 too narrow.
DType widened(DType dtype) {
  if (dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2) return DType::kBFloat16;
  return dtype == DType::kInt8 ? DType::kInt32 : dtype;
}

}  // namespace

TensorView layout_like(const TensorView& model) { return packed(model, order_of(model)); }

TensorView output_layout(const TensorView& q, const TensorView& v) {
  if (q.rank == 0 || v.rank == 0) throw Unreadable(q.rank == 0 ? "q" : "v");
  TensorView out = q;
  out.shape[q.rank - 1] = v.shape[v.rank - 1];
  out.dtype = widened(q.dtype);
  return packed(out, order_of(q));
}

TensorView lse_layout(const TensorView& q) {
  if (q.rank == 0) throw Unreadable("q");
  TensorView lse{.dtype = DType::kFloat32, .device = q.device, .rank = q.rank - 1};
  std::copy_n(q.shape.begin(), lse.rank, lse.shape.begin());
  if (lse.rank == 2) std::swap(lse.shape[0], lse.shape[1]);
  return packed(lse, kRowMajor);
}

TensorView product_layout(const TensorView& a, const TensorView& b, const TensorView& batched,
                          std::optional<DType> dtype) {
  TensorView out{.dtype = dtype.value_or(widened(a.dtype)), .device = a.device};
  if (a.rank < 2 || b.rank < 2) return out;  // Validation will word the error.
  if (batched.rank == 3) out.shape[out.rank++] = batched.shape[0];
  out.shape[out.rank++] = a.shape[a.rank - 2];
  out.shape[out.rank++] = b.shape[b.rank - 1];
  return packed(out, kRowMajor);
}

TensorView scale_layout(const QuantizeArguments& arguments) {
  TensorView scale = arguments.x;
  scale.dtype = DType::kFloat32;
  const auto count_blocks = [&](int axis, std::int64_t side) {
    if (axis < 0) return;
    std::int64_t& size = scale.shape[axis];
    size = side > 0 && side <= size ? ceil_div(size, side) : std::min<std::int64_t>(size, 1);
  };
  count_blocks(scale.rank - 2, arguments.block_rows);
  count_blocks(scale.rank - 1, arguments.block_columns);
  return packed(scale, kRowMajor);
}

}  // namespace tilewright::python
