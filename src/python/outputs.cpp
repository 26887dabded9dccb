#include "python/outputs.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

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

}  // namespace

TensorView layout_like(const TensorView& model) { return packed(model, order_of(model)); }

TensorView output_layout(const TensorView& q, const TensorView& v) {
  if (q.rank == 0 || v.rank == 0) throw Unreadable(q.rank == 0 ? "q" : "v");
  TensorView out = q;
  out.shape[q.rank - 1] = v.shape[v.rank - 1];
  if (q.dtype == DType::kFloat8E4M3 || q.dtype == DType::kFloat8E5M2) out.dtype = DType::kBFloat16;
  return packed(out, order_of(q));
}

TensorView lse_layout(const TensorView& q) {
  if (q.rank == 0) throw Unreadable("q");
  TensorView lse{.dtype = DType::kFloat32, .device = q.device, .rank = q.rank - 1};
  std::copy_n(q.shape.begin(), lse.rank, lse.shape.begin());
  if (lse.rank == 2) std::swap(lse.shape[0], lse.shape[1]);
  return packed(lse, kRowMajor);
}

}  // namespace tilewright::python
