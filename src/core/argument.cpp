#include "core/argument.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <string>
#include <variant>

#include "core/overlap.h"
#include "core/reject.h"

namespace tilewright {
namespace {

/// Far beyond any memory, and small enough that sums of byte offsets cannot overflow.
constexpr double kMaxSpan = 0x1p56;

std::string list_of(std::span<const DType> types) {
  std::string text;
  for (std::size_t index = 0; index < types.size(); ++index) {
    if (index > 0) text += index + 1 == types.size() ? " or " : ", ";
    text += name_of(types[index]);
  }
  return text;
}

}  // namespace

Argument::Argument(const char* name, const TensorView& view, Purpose purpose)
    : name_(name), view_(&view), purpose_(purpose) {
  if (view.rank < 0 || view.rank > TensorView::kMaxRank) {
    reject(name, " has ", view.rank, " dimensions, but must have from 0 to ", TensorView::kMaxRank);
  }
  double span = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] < 0 || view.shape[axis] > kMaxLength) {
      reject(name, " has shape ", shape_of(view), ", but each size must be from 0 to ", kMaxLength);
    }
    span += std::abs(static_cast<double>(stride(axis))) * (size(axis) - 1);
  }
  if (is_empty(view)) return;
  if (span > kMaxSpan) {
    reject(name, " has strides ", strides_of(view), ", but must span at most 2^56 elements");
  }
  if (view.data == nullptr && purpose == Purpose::kRun) {
    reject(name, " has a null address, but its shape ", shape_of(view), " needs memory");
  }
  if ((reinterpret_cast<std::uintptr_t>(view.data) & (size_of(view.dtype) - 1)) != 0) {
    reject(name, " is at address ", view.data, ", but ", view.dtype, " must be aligned to ",
           size_of(view.dtype), " bytes");
  }
}

Argument::Argument(const char* name, const TensorView& view, const Argument& first)
    : Argument(name, view, first.purpose_) {
  if (view.device != first.view().device) {
    reject(name, " is on device ", view.device, ", but must be on ", first.view().device, ", as ",
           first.name(), " is");
  }
}

void Argument::require_rank(int rank, const char* layout) const {
  if (view_->rank != rank) {
    reject(name_, " has shape ", shape_of(*view_), ", but must have ", rank,
           rank == 1 ? " dimension: " : " dimensions: ", layout);
  }
}

void Argument::require_shape(std::initializer_list<std::int64_t> shape, const char* layout) const {
  if (!std::ranges::equal(shape_of(*view_).values, shape)) {
    reject(name_, " has shape ", shape_of(*view_), ", but must have shape ", layout, " = ",
           Extents{shape});
  }
}

void Argument::require_shape_of(const Argument& other) const {
  if (!std::ranges::equal(shape_of(*view_).values, shape_of(other.view()).values)) {
    reject(name_, " has shape ", shape_of(*view_), ", but must have shape ", shape_of(other.view()),
           ", as ", other.name(), " has");
  }
}

int Argument::head_dim(int limit) const {
  const int dim = size(rank() - 1);
  if (dim < 1 || dim > limit) {
    reject(name_, " has head dim ", dim, ", but must have one from 1 to ", limit);
  }
  return dim;
}

void Argument::require_type(std::span<const DType> allowed, const char* reason) const {
  if (std::ranges::find(allowed, dtype()) == allowed.end()) {
    reject(name_, " has dtype ", dtype(), ", but must be ", list_of(allowed), reason);
  }
}

void Argument::require_type_of(const Argument& other) const {
  if (dtype() != other.dtype()) {
    reject(name_, " has dtype ", dtype(), ", but must be ", other.dtype(), ", as ", other.name(),
           " is");
  }
}

void Argument::require_writable() const {
  if (overlaps_itself(*view_)) {
    reject(name_, " overlaps itself, with shape ", shape_of(*view_), " and strides ",
           strides_of(*view_), ", but each of its elements must have its own memory");
  }
}

void Argument::require_apart_from(const Argument& other) const {
  if (view_->data != nullptr && other.view().data != nullptr && overlap(*view_, other.view())) {
    reject(name_, " overlaps ", other.name(), ", but must have its own memory");
  }
}

void* Argument::address() const {
  if (view_->data != nullptr || purpose_ == Purpose::kRun || is_empty(*view_)) return view_->data;
  // To an operator, null means absent. This stands in: well aligned, and unlike any other's.
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(view_) << 8);
}

std::int64_t Argument::stride(int axis) const {
  return axis >= 0 && axis < rank() && view_->shape[axis] > 1 ? view_->strides[axis] : 0;
}

Strided Argument::strided(Axes axes) const {
  const bool lone_column = axes.column < 0 || size(axes.column) <= 1;
  return {.data = address(),
          .batch = stride(axes.batch),
          .head = stride(axes.head),
          .row = stride(axes.row),
          .column = lone_column ? 1 : stride(axes.column),
          .dtype = dtype()};
}

Matrix Argument::matrix() const {
  return {.data = address(),
          .batch = stride(rank() - 3),
          .row = stride(rank() - 2),
          .column = stride(rank() - 1),
          .dtype = dtype()};
}

Indices Argument::indices() const {
  require_type(std::array{DType::kInt32, DType::kInt64});
  return {
      .data = address(), .row = stride(0), .column = stride(1), .wide = dtype() == DType::kInt64};
}

Argument Call::output(const char* name, const TensorView& view) {
  const Argument argument = input(name, view);
  argument.require_writable();
  argument.require_apart_from(first_);
  outputs_.at(output_count_++) = argument;
  return argument;
}

Argument Call::input(const char* name, const TensorView& view) const {
  const Argument argument(name, view, first_);
  for (int index = 0; index < output_count_; ++index) outputs_[index].require_apart_from(argument);
  return argument;
}

float finite_float(const char* name, double value) {
  if (std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
    reject(name, " is ", value, ", but must be finite in float32");
  }
  return static_cast<float>(value);
}

HeadScale validate_scale(const Call& call, const char* name, const Scale& scale, ScaleRule rule) {
  if (const float* value = std::get_if<float>(&scale)) {
    if (!std::isfinite(*value) || (rule.divides && *value == 0)) {
      reject(name, " is ", *value, ", but must be finite", rule.divides ? " and not zero" : "");
    }
    return {.value = *value};
  }
  const Argument tensor = call.input(name, std::get<TensorView>(scale));
  tensor.require_type(std::array{DType::kFloat32});
  const int rank = tensor.rank();
  const auto fits = [&](int axis, int size) {
    return axis < 0 || tensor.size(axis) == 1 || tensor.size(axis) == size;
  };
  if (rank > 2 || !fits(rank - 1, rule.kv_heads) || !fits(rank - 2, rule.batch)) {
    const std::string by_request =
        rule.batch < 0 ? "" : ", or have shape [B,Hkv] with B = " + std::to_string(rule.batch);
    reject(name, " has shape ", shape_of(tensor.view()),
           ", but must hold 1 or Hkv = ", rule.kv_heads, " values", by_request);
  }
  const Strided strided = tensor.strided({.batch = rank - 2, .head = rank - 1});
  return {.data = static_cast<const float*>(strided.data),
          .batch = strided.batch,
          .head = strided.head};
}

}  // namespace tilewright
