#include "python/reader.h"

#include <cstddef>

#include "python/torch.h"

namespace tilewright::python {
namespace {

/// Asks the module `numbers`, with which NumPy registers its scalars.
bool is_number(PyObject* object, const char* kind) {
  const int answer = PyObject_IsInstance(object, import_from("numbers", kind).get());
  if (answer < 0) throw PythonError();
  return answer != 0;
}

std::optional<double> read_number(PyObject* object, std::string_view name) {
  if (object == Py_None) return std::nullopt;
  if (PyLong_Check(object)) return static_cast<double>(read_integer(object, name));
  if (!PyFloat_Check(object) && !is_number(object, "Real")) throw Unreadable(name);
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

Window read_window(PyObject* object) {
  if (object == Py_None) return {};
  if ((!PyTuple_Check(object) && !PyList_Check(object)) || PySequence_Size(object) != 2) {
    throw Unreadable("window");
  }
  const auto side = [object](int index) {
    return read_integer(own(PySequence_GetItem(object, index)).get(), "window");
  };
  return {.left = side(0), .right = side(1)};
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

void Reader::read(AttentionArguments& arguments) {
  arguments.q = tensor("q");
  arguments.k = tensor("k");
  arguments.v = tensor("v");
  arguments.mask = optional_tensor("mask");
  arguments.options = attention_options();
}

void Reader::read(VarlenAttentionArguments& arguments) {
  arguments.q = tensor("q");
  arguments.k = tensor("k");
  arguments.v = tensor("v");
  arguments.cu_seqlens_q = tensor("cu_seqlens_q");
  arguments.cu_seqlens_k = tensor("cu_seqlens_k");
  arguments.options = attention_options();
}

void Reader::read(PagedAttentionArguments& arguments) {
  arguments.q = tensor("q");
  arguments.k_cache = tensor("k_cache");
  arguments.v_cache = tensor("v_cache");
  arguments.cu_seqlens_q = tensor("cu_seqlens_q");
  arguments.kv_lens = tensor("kv_lens");
  arguments.block_table = tensor("block_table");
  arguments.q_scale = scale("q_scale");
  arguments.k_scale = scale("k_scale");
  arguments.v_scale = scale("v_scale");
  arguments.out_scale = scale("out_scale");
  arguments.options = attention_options();
}

void Reader::read(WriteKvCacheArguments& arguments) {
  arguments.k = tensor("k");
  arguments.v = tensor("v");
  arguments.k_cache = tensor("k_cache");
  arguments.v_cache = tensor("v_cache");
  arguments.slots = tensor("slots");
  arguments.k_scale = scale("k_scale");
  arguments.v_scale = scale("v_scale");
}

void Reader::read(MergeAttentionArguments& arguments) {
  arguments.out_a = tensor("out_a");
  arguments.lse_a = tensor("lse_a");
  arguments.out_b = tensor("out_b");
  arguments.lse_b = tensor("lse_b");
}

PyObject* Reader::input(int index) const {
  PyObject* object = PyTuple_GetItem(inputs_, index);
  if (object == nullptr) throw PythonError();
  return object;
}

TensorView Reader::view_of(PyObject* object, std::string_view name) const {
  const bool fits =
      accepted_ == Tensors::kAny ? torch::is_tensor(object) : torch::is_plain_tensor(object);
  if (!fits || (accepted_ == Tensors::kPlainWithoutGrad && torch::requires_grad(object))) {
    throw Unreadable(name);
  }
  const std::optional<TensorView> view = torch::view_of(object, name);
  if (!view) throw Unreadable(name);
  return *view;
}

TensorView Reader::tensor(std::string_view name) {
  const TensorView view = view_of(next(), name);
  if (position_ == 1) device_ = view.device;
  return view;
}

std::optional<TensorView> Reader::optional_tensor(std::string_view name) {
  PyObject* object = next();
  if (object == Py_None) return std::nullopt;
  return view_of(object, name);
}

Scale Reader::scale(std::string_view name) {
  PyObject* object = next();
  if (torch::is_tensor(object)) return view_of(object, name);
  return static_cast<float>(read_number(object, name).value_or(1));
}

AttentionOptions Reader::attention_options() {
  return {.causal = read_flag(next(), "causal"),
          .scale = read_number(next(), "scale"),
          .window = read_window(next()),
          .softcap = read_number(next(), "softcap"),
          .sinks = optional_tensor("sinks"),
          .alibi_slopes = optional_tensor("alibi_slopes"),
          .batch_invariant = read_flag(next(), "batch_invariant")};
}

}  // namespace tilewright::python
