#include "python/reader.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "core/activation.h"
#include "core/reject.h"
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

std::array<std::int64_t, 2> read_pair(PyObject* object, std::string_view name) {
  if ((!PyTuple_Check(object) && !PyList_Check(object)) || PySequence_Size(object) != 2) {
    throw Unreadable(name);
  }
  const auto side = [&](int index) {
    return read_integer(own(PySequence_GetItem(object, index)).get(), name);
  };
  return {side(0), side(1)};
}

Window read_window(PyObject* object) {
  if (object == Py_None) return {};
  const auto [left, right] = read_pair(object, "window");
  return {.left = left, .right = right};
}

Activation read_activation(PyObject* object) {
  if (object == Py_None) return Activation::kNone;
  const std::string_view name = read_text(object, "activation");
  const auto* found = std::find(kActivationNames.begin() + 1, kActivationNames.end(), name);
  if (found == kActivationNames.end()) {
    reject("activation is \"", name,
           R"(", but must be "relu", "gelu", "gelu_tanh", "silu" or None)");
  }
  return static_cast<Activation>(found - kActivationNames.begin());
}

DType read_dtype(PyObject* object, std::string_view name) {
  const std::optional<DType> dtype = torch::dtype_of(object);
  if (!dtype) throw Unreadable(name);
  return *dtype;
}

std::optional<DType> read_out_dtype(PyObject* object) {
  if (object == Py_None) return std::nullopt;
  return read_dtype(object, "out_dtype");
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
  // Validation refuses a rank that is too high.
  for (int axis = 0; axis < std::min(view.rank, TensorView::kMaxRank); ++axis) {
    view.shape[axis] = read_integer(PyTuple_GetItem(field(3), axis), name);
    view.strides[axis] = read_integer(PyTuple_GetItem(field(4), axis), name);
  }
  return view;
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

void Reader::read(GemmArguments& arguments) {
  arguments.a = tensor("a");
  arguments.b = tensor("b");
  arguments.bias = optional_tensor("bias");
  arguments.c = optional_tensor("c");
  arguments.alpha = number("alpha");
  arguments.beta = read_number(next(), "beta");
  arguments.activation = read_activation(next());
  arguments.a_scale = scale("a_scale");
  arguments.b_scale = scale("b_scale");
  out_dtype_ = read_out_dtype(next());
}

void Reader::read(GroupedGemmArguments& arguments) {
  arguments.a = tensor("a");
  arguments.b = tensor("b");
  arguments.offsets = tensor("offsets");
  arguments.bias = optional_tensor("bias");
  arguments.a_scale = scale("a_scale");
  arguments.b_scale = scale("b_scale");
  out_dtype_ = read_out_dtype(next());
}

void Reader::read(MoeArguments& arguments) {
  arguments.x = tensor("x");
  arguments.w_gate_up = tensor("w_gate_up");
  arguments.w_down = tensor("w_down");
  arguments.expert_ids = tensor("expert_ids");
  arguments.expert_weights = tensor("expert_weights");
  arguments.gate_up_bias = optional_tensor("gate_up_bias");
  arguments.down_bias = optional_tensor("down_bias");
  arguments.gate_up_scale = optional_tensor("gate_up_scale");
  arguments.down_scale = optional_tensor("down_scale");
  arguments.options = {.activation = read_activation(next()),
                       .interleaved = read_flag(next(), "interleaved"),
                       .limit = read_number(next(), "limit"),
                       .silu_alpha = number("silu_alpha"),
                       .up_offset = number("up_offset")};
  out_dtype_ = read_out_dtype(next());
}

void Reader::read(QuantizeArguments& arguments) {
  arguments.x = tensor("x");
  const auto [rows, columns] = read_pair(next(), "block");
  arguments.block_rows = rows;
  arguments.block_columns = columns;
  out_dtype_ = read_dtype(next(), "dtype");
}

PyObject* Reader::input(int index) const {
  PyObject* object = PyTuple_GetItem(inputs_, index);
  if (object == nullptr) throw PythonError();
  return object;
}

TensorView Reader::view_of(PyObject* object, std::string_view name) const {
  if (accepted_ == Tensors::kDescribed) return read_layout(object, name);
  const bool fits =
      accepted_ == Tensors::kAny ? torch::is_tensor(object) : torch::is_plain_tensor(object);
  if (!fits || (accepted_ == Tensors::kPlainWithoutGrad && torch::requires_grad(object))) {
    throw Unreadable(name);
  }
  const std::optional<TensorView> view = torch::view_of(object, name);
  if (!view) throw Unreadable(name);
  return *view;
}

TensorView Reader::output(PyObject* object) const {
  const TensorView view = view_of(object, "out");
  if (out_dtype_ && *out_dtype_ != view.dtype) {
    reject("out_dtype is ", *out_dtype_, ", but must be left out or be ", view.dtype,
           ", as out is");
  }
  return view;
}

TensorView Reader::tensor(std::string_view name) {
  const TensorView view = view_of(next(), name);
  if (position_ == 1) {
    device_ = view.device;
    dtype_ = view.dtype;
  }
  return view;
}

std::optional<TensorView> Reader::optional_tensor(std::string_view name) {
  PyObject* object = next();
  if (object == Py_None) return std::nullopt;
  return view_of(object, name);
}

Scale Reader::scale(std::string_view name) {
  PyObject* object = next();
  if (torch::is_tensor(object) || PyTuple_Check(object)) return view_of(object, name);
  return static_cast<float>(read_number(object, name).value_or(1));
}

double Reader::number(std::string_view name) {
  const std::optional<double> value = read_number(next(), name);
  if (!value) throw Unreadable(name);
  return *value;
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
