// The words in which an operation declares itself, in src/ops/NAME/op.h. Python's binding, torch's
// schemas and fake kernels, discovery and tuning all work from that declaration.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "core/operator.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// An operation specialises this for its public struct of arguments:
///
///   kName     Its name in Python, and in torch.ops.tilewright.
///   kCall     Its public function.
///   fields(arguments, visit)
///             Calls `visit(role, name, field)` for each input, in the order of torch's schema and
///             starting with a tensor. Then `visit(kOutput, name, field, layout)` for each output,
///             where `layout()` gives the OutputLayout of a new one.
///
/// Beside it go `validate`, which makes a problem of the arguments, and for that problem what
/// dispatch/dispatch.h lists.
template <class Arguments>
struct Op;

inline constexpr struct Input {
} kInput;

/// A tensor that the call changes in place.
inline constexpr struct Written {
} kWritten;

/// In Python the first may be given as `out`, and an optional one is asked for with `return_NAME`.
inline constexpr struct Output {
} kOutput;

/// Stands for the input `out_dtype`. C++ has no such field, as its callers supply the output.
struct OutputType {};

/// A size of an output. It says where the size comes from, so that it holds for symbolic sizes too.
struct Extent {
  const TensorView* tensor = nullptr;  ///< An input. With none, the size is `count`.
  int axis = 0;
  std::int64_t per = 1;  ///< It counts blocks this long along the axis; -1 for one block of all.
  std::int64_t count = 0;
};

/// Validation comes later, so a layout must be safe to compute for inputs of any rank.
struct OutputLayout {
  DType dtype;
  int rank = 0;
  std::array<Extent, TensorView::kMaxRank> shape{};
  /// Dimensions lie in memory as this input's do, or row-major.
  const TensorView* order = nullptr;

  OutputLayout(DType type, std::initializer_list<Extent> extents) : dtype(type) {
    for (const Extent& extent : extents) shape.at(rank++) = extent;
  }

  /// With an input's shape and order.
  OutputLayout(DType type, const TensorView& like) : dtype(type), order(&like) {
    for (; rank < like.rank; ++rank) shape.at(rank) = {.tensor = &like, .axis = rank};
  }
};

/// fp8 is too coarse to be an output unless that is asked for, and int8 too narrow.
constexpr DType widened(DType dtype) {
  if (dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2) return DType::kBFloat16;
  return dtype == DType::kInt8 ? DType::kInt32 : dtype;
}

/// Where a problem's operators come from. An operation specialises kBackends for its problem.
template <class Problem>
struct Backends {
  using Add = void (*)(OperatorList<Problem>&);

  void (*reference)(const Problem&);  ///< The definition, in fp64.
  Add cpu, portable, hopper = nullptr, blackwell = nullptr;
};

template <class Problem>
constexpr auto kBackends = nullptr;

/// What a call must share with a tuned problem: its device and sizes, and each operand's type,
/// layout and alignment.
using TuningKey = std::array<int, 17>;

/// To list operators, tensors need no memory.
enum class Purpose : std::uint8_t { kRun, kDiscovery };

}  // namespace tilewright
