// Turns the arguments of a call from Python into the types of the public API.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <string_view>

#include "python/object.h"
#include "tilewright/attention.h"
#include "tilewright/gemm.h"
#include "tilewright/tensor.h"

namespace tilewright::python {

/// An argument that the library cannot take as it is. Python then words the error, or finds
/// another way to make the call.
struct Unreadable : std::exception {
  explicit Unreadable(std::string_view argument) : name(argument) {}

  std::string_view name;
};

/// Which tensors a reader takes.
enum class Tensors : std::uint8_t {
  kAny,               ///< torch's dispatcher has already dealt with all that is special.
  kPlain,             ///< No subclass and no lazy negation.
  kPlainWithoutGrad,  ///< Nor one that autograd must follow.
  kDescribed  ///< Only the `Layout`s of python/tilewright/_layouts.py, which have no memory.
};

std::int64_t read_integer(PyObject* object, std::string_view name);
bool read_flag(PyObject* object, std::string_view name);

/// Empty for None. The text lives as long as the object.
std::string_view read_text(PyObject* object, std::string_view name);

/// Reads a tuple of inputs, in the order of python/tilewright/_calls.py.
class Reader {
 public:
  Reader(PyObject* inputs, Tensors accepted) : inputs_(inputs), accepted_(accepted) {}

  void read(AttentionArguments& arguments);
  void read(VarlenAttentionArguments& arguments);
  void read(PagedAttentionArguments& arguments);
  void read(WriteKvCacheArguments& arguments);
  void read(MergeAttentionArguments& arguments);
  void read(GemmArguments& arguments);
  void read(GroupedGemmArguments& arguments);
  void read(MoeArguments& arguments);
  void read(QuantizeArguments& arguments);

  [[nodiscard]] PyObject* input(int index) const;
  [[nodiscard]] TensorView view_of(PyObject* object, std::string_view name) const;

  /// The view of `out`, which must agree with `out_dtype`.
  [[nodiscard]] TensorView output(PyObject* object) const;

  /// The type that the inputs ask for, once they have been read.
  [[nodiscard]] std::optional<DType> out_dtype() const { return out_dtype_; }

  /// Those of the first input, once it has been read.
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }

 private:
  PyObject* next() { return input(position_++); }
  TensorView tensor(std::string_view name);
  std::optional<TensorView> optional_tensor(std::string_view name);
  Scale scale(std::string_view name);
  double number(std::string_view name);
  AttentionOptions attention_options();

  PyObject* inputs_;
  Tensors accepted_;
  int position_ = 0;
  Device device_;
  DType dtype_{};
  std::optional<DType> out_dtype_;
};

}  // namespace tilewright::python
