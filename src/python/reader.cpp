#include "python/reader.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "core/host_device.h"
#include "core/reject.h"
#include "ops/gemm/packed/formats.h"
#include "python/torch.h"

namespace tilewright::python {
namespace {

/// Asks the module `numbers`, with which NumPy registers its scalars.
bool is_number(PyObject* object, const char* kind) {
  const int answer = PyObject_IsInstance(object, import_from("numbers", kind).get());
  if (answer < 0) throw PythonError();
  return answer != 0;
}

/// The tuple is (address, dtype, the GPU's index or -1, shape, strides).
TensorView read_layout(PyObject* object, std::string_view name) {
  if (!PyTuple_Check(object) || PyTuple_Size(object) != 5) throw Unreadable(name);
  const auto field = [&](int index) { return PyTuple_GetItem(object, index); };
  const auto gpu = static_cast<int>(read_integer(field(2), name));
  TensorView view{.data = reinterpret_cast<void*>(read_integer(field(0), name)),
                  .dtype = read_dtype(field(1), name),
                  .device = gpu < 0 ? Device::cpu() : Device::cuda(gpu),
                  .rank = static_cast<int>(PyTuple_Size(field(3)))};
  if (view.rank > TensorView::kMaxRank) {
    reject(name, " has ", view.rank, " dimensions, but must have from 0 to ", TensorView::kMaxRank);
  }
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = read_integer(PyTuple_GetItem(field(3), axis), name);
    view.strides[axis] = read_integer(PyTuple_GetItem(field(4), axis), name);
  }
  return view;
}

std::int64_t length_of(const Extent& extent) {
  if (extent.tensor == nullptr) return std::max<std::int64_t>(extent.count, 0);
  const std::int64_t size = extent.tensor->shape[extent.axis];
  if (extent.per == 1) return size;
  return extent.per > 0 && extent.per <= size ? ceil_div(size, extent.per)
                                              : std::min<std::int64_t>(size, 1);
}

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

}  // namespace

std::int64_t read_integer(PyObject* object, std::string_view name) {
  if (!PyLong_Check(object) && !is_number(object, "Integral")) throw Unreadable(name);
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow != 0) throw Unreadable(name);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

DType read_dtype(PyObject* object, std::string_view name) {
  const std::optional<DType> dtype = torch::dtype_of(object);
  if (!dtype) throw Unreadable(name);
  return *dtype;
}

bool read_flag(PyObject* object, std::string_view name) {
  return object != Py_False && (object == Py_True || read_integer(object, name) != 0);
}

std::string_view read_text(PyObject* object, std::string_view name) {
  if (object == Py_None) return {};
  if (!PyUnicode_Check(object)) throw Unreadable(name);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) throw PythonError();
  return {text, static_cast<std::size_t>(size)};
}

Reader::Reader(Values values, Tensors accepted) : values_(values), accepted_(accepted) {
  if (values.size() < 2) throw InvalidArgument("wrong number of arguments");
}

PyObject* Reader::next() {
  if (position_ + 2 == values_.size()) throw InvalidArgument("wrong number of arguments");
  return values_[position_++];
}

void Reader::read(PyObject* object, std::string_view name, TensorView& view) {
  if (accepted_ == Tensors::kDescribed) {
    view = read_layout(object, name);
    described_.emplace_back(&view, name);
  } else {
    const bool fits =
        accepted_ == Tensors::kAny ? torch::is_tensor(object) : torch::is_plain_tensor(object);
    if (!fits || (accepted_ == Tensors::kPlainWithoutGrad && torch::requires_grad(object))) {
      throw Unreadable(name);
    }
    const std::optional<TensorView> found = torch::view_of(object, name);
    if (!found || (found->dtype == DType::kUInt8 && !takes_bytes_)) throw Unreadable(name);
    view = *found;
  }
  if (object == values_.front()) {
    device_ = view.device;
    dtype_ = view.dtype;
  }
}

void Reader::read(PyObject* object, std::string_view name, Scale& scale) {
  if (object == Py_None) return;
  if (torch::is_tensor(object) || PyTuple_Check(object)) {
    read(object, name, scale.emplace<TensorView>());
  } else {
    double number = 1;
    read(object, name, number);
    scale = static_cast<float>(number);
  }
}

void Reader::read(PyObject* object, std::string_view name, Weights weights) {
  auto& [plain, packed] = weights;
  if (torch::is_tensor(object) || PyTuple_Check(object)) {
    read(object, name, plain);
    return;
  }
  // Those of PackedWeights, in python/tilewright/_weights.py. It is frozen, so they outlive the
  // call.
  static const std::array kAttributes = [](auto... texts) {
    return std::array{own(PyUnicode_InternFromString(texts)).release()...};
  }("format", "k", "codes", "scales", "zeros", "global_scale", "order");
  const auto* next_attribute = kAttributes.data();
  const auto read_each = [&](auto&... fields) {
    const auto read_one = [&](auto& field) {
      const Object value(PyObject_GetAttr(object, *next_attribute++));
      // A value that only we refer to would be freed under the call.
      if (value == nullptr || Py_REFCNT(value.get()) == 1) {
        PyErr_Clear();
        throw Unreadable(name);
      }
      read(value.get(), name, field);
    };
    (read_one(fields), ...);
  };
  PackedWeights& w = packed.emplace();
  takes_bytes_ = true;
  read_each(w.format, w.k, w.codes, w.scales, w.zeros, w.global_scale, w.order);
  takes_bytes_ = false;
}

void Reader::read(PyObject* object, std::string_view name, double& number) {
  if (PyLong_Check(object)) {
    number = static_cast<double>(read_integer(object, name));
    return;
  }
  if (!PyFloat_Check(object) && !is_number(object, "Real")) throw Unreadable(name);
  number = PyFloat_AsDouble(object);
  if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
}

void Reader::read(PyObject* object, std::string_view name, Block block) {
  if ((!PyTuple_Check(object) && !PyList_Check(object)) || PySequence_Size(object) != 2) {
    throw Unreadable(name);
  }
  const auto side = [&](int index) {
    return read_integer(own(PySequence_GetItem(object, index)).get(), name);
  };
  block = std::pair(side(0), side(1));
}

std::size_t Reader::choose(PyObject* object, std::string_view name,
                           std::span<const std::string_view> choices) {
  const bool takes_none = choices.front() == "none";
  if (object == Py_None && takes_none) return 0;
  const std::string_view given = read_text(object, name);
  const auto named = choices.subspan(takes_none ? 1 : 0);
  if (const auto found = std::ranges::find(named, given); found != named.end()) {
    return &*found - choices.data();
  }
  std::string list;
  for (const std::string_view& choice : named) {
    if (!list.empty()) list += &choice == &named.back() && !takes_none ? " or " : ", ";
    list.append("\"").append(choice).append("\"");
  }
  reject(name, " is \"", given, "\", but must be ", list, takes_none ? " or None" : "");
}

bool Reader::take_out(TensorView& view) {
  if (!outputs_.empty() || out() == Py_None) return false;
  const bool may_be_a_type = accepted_ == Tensors::kAny || accepted_ == Tensors::kDescribed;
  if (may_be_a_type && torch::dtype_of(out())) {
    out_dtype_ = torch::dtype_of(out());
    return false;
  }
  read(out(), "out", view);
  if (out_dtype_ && *out_dtype_ != view.dtype) {
    reject("out_dtype is ", *out_dtype_, ", but must be left out or be ", view.dtype,
           ", as out is");
  }
  written_.push_back(out());
  outputs_.push_back(share(out()));
  return true;
}

// For symbolic sizes, python/tilewright/_outputs.py follows the same rules.
void Reader::make(TensorView& view, const OutputLayout& layout) {
  view = {.dtype = outputs_.empty() ? out_dtype_.value_or(layout.dtype) : layout.dtype,
          .device = device_,
          .rank = layout.rank};
  const Order order = layout.order != nullptr ? order_of(*layout.order) : kRowMajor;
  // Unsigned, since a broadcast shape may be vast. torch then refuses to allocate it.
  std::uint64_t step = 1;
  for (int place = view.rank - 1; place >= 0; --place) {
    const int axis = order[place];
    view.shape[axis] = length_of(layout.shape[axis]);
    view.strides[axis] = static_cast<std::int64_t>(step);
    step *= std::max<std::int64_t>(view.shape[axis], 1);
  }
  outputs_.push_back(accepted_ == Tensors::kDescribed ? describe(layout, view.dtype)
                                                      : torch::allocate(view, values_.front()));
}

/// (dtype, the extents, the input whose order it has), with each input as its name or None.
Object Reader::describe(const OutputLayout& layout, DType dtype) const {
  const auto named = [&](const TensorView* tensor) {
    for (const auto& [view, name] : described_) {
      if (view == tensor) return text(std::string(name));
    }
    return share(Py_None);
  };
  const Object extents = tuple_of(std::span(layout.shape).first(layout.rank), [&](const Extent& e) {
    return build("OiLL", named(e.tensor).get(), e.axis, e.per, e.count);
  });
  return build("OOO", torch::dtype_object(dtype), extents.get(), named(layout.order).get());
}

}  // namespace tilewright::python
