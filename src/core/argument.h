// The checks that every operation makes on its tensors. Each throws InvalidArgument with the
// argument's name, what was given and what is needed. One that passes allocates nothing.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "core/declaration.h"
#include "core/indices.h"
#include "core/strided.h"
#include "tilewright/tensor.h"

namespace tilewright {

inline constexpr std::array kComputeTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32};
inline constexpr std::array kFloat8Types{DType::kFloat8E4M3, DType::kFloat8E5M2};

constexpr bool is_fp8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

/// The dimensions of a tensor that hold a problem's four axes; -1 if it has none for one.
struct Axes {
  int batch = -1, head = -1, row = -1, column = -1;
};

inline constexpr Axes kDenseAxes{.batch = 0, .head = 1, .row = 2, .column = 3};
inline constexpr Axes kDenseLseAxes{.batch = 0, .head = 1, .row = 2};
inline constexpr Axes kPackedAxes{.head = 1, .row = 0, .column = 2};
inline constexpr Axes kPackedLseAxes{.head = 0, .row = 1};
inline constexpr Axes kCacheAxes{.batch = 0, .head = 2, .row = 1, .column = 3};

/// A tensor under the name by which Python callers know it. It refers to the view, and owns
/// nothing.
class Argument {
 public:
  /// Checks that the view is well formed: its sizes, strides and address.
  Argument(const char* name, const TensorView& view, Purpose purpose);

  /// Also checks that it is on the same device as the call's first tensor.
  Argument(const char* name, const TensorView& view, const Argument& first);

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] const TensorView& view() const { return *view_; }
  [[nodiscard]] DType dtype() const { return view_->dtype; }
  [[nodiscard]] int rank() const { return view_->rank; }
  [[nodiscard]] int size(int axis) const { return static_cast<int>(view_->shape[axis]); }
  /// Counts back from the last dimension. One that the tensor lacks has size 1.
  [[nodiscard]] int size_from_end(int back) const {
    return back < rank() ? size(rank() - 1 - back) : 1;
  }

  /// `layout` names the dimensions for the message, such as "[B,H,Sq,D]".
  void require_rank(int rank, const char* layout) const;
  void require_shape(std::initializer_list<std::int64_t> shape, const char* layout) const;
  void require_shape_of(const Argument& other) const;
  /// Checks that the last dimension has from 1 to `limit` elements, and returns their number.
  [[nodiscard]] int head_dim(int limit) const;

  /// `reason` ends the message, if the types that are allowed depend on another argument.
  void require_type(std::span<const DType> allowed, const char* reason = "") const;
  void require_type_of(const Argument& other) const;

  /// For an output: no two of its elements share an address.
  void require_writable() const;
  /// For an output: it shares no memory with another argument.
  void require_apart_from(const Argument& other) const;

  [[nodiscard]] Strided strided(Axes axes) const;
  /// The last three dimensions, or as many as there are.
  [[nodiscard]] Matrix matrix() const;
  /// Checks that the type is int32 or int64.
  [[nodiscard]] Indices indices() const;

 private:
  [[nodiscard]] void* address() const;
  [[nodiscard]] std::int64_t stride(int axis) const;

  const char* name_;
  const TensorView* view_;
  Purpose purpose_;
};

/// The tensors of one call. Each is checked as it is added: that it is on the first one's device,
/// and that nothing which the call writes shares memory with anything else.
class Call {
 public:
  /// The first tensor is an input.
  Call(const char* name, const TensorView& view, Purpose purpose) : first_(name, view, purpose) {}

  [[nodiscard]] const Argument& first() const { return first_; }

  /// Every output is added before any further input.
  Argument output(const char* name, const TensorView& view);
  [[nodiscard]] Argument input(const char* name, const TensorView& view) const;

 private:
  Argument first_;
  std::array<Argument, 4> outputs_{first_, first_, first_, first_};
  int output_count_ = 0;
};

/// Throws unless the number is finite in fp32.
float finite_float(const char* name, double value);

/// How a quantisation scale may vary, and whether the call divides by it.
struct ScaleRule {
  int batch = -1;  ///< -1 if the call has no requests.
  int kv_heads = 0;
  bool divides = false;
};

HeadScale validate_scale(const Call& call, const char* name, const Scale& scale, ScaleRule rule);

}  // namespace tilewright
