// Fills an operation's struct of arguments from Python's values, as its declaration says.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "core/declaration.h"
#include "python/object.h"
#include "tilewright/attention.h"
#include "tilewright/packed_weights.h"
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
  kPlain,             ///< No subclass and no lazy negation.
  kPlainWithoutGrad,  ///< Nor one that autograd must follow.
  kAny,               ///< torch's dispatcher has already dealt with all that is special.
  kDescribed  ///< Only the `Layout`s of python/tilewright/_layouts.py, which have no memory.
};

std::int64_t read_integer(PyObject* object, std::string_view name);
DType read_dtype(PyObject* object, std::string_view name);
bool read_flag(PyObject* object, std::string_view name);

/// Empty for None. The text lives as long as the object.
std::string_view read_text(PyObject* object, std::string_view name);

using Block = std::tuple<std::int64_t&, std::int64_t&>;
using Weights = std::tuple<TensorView&, std::optional<PackedWeights>&>;

/// An enum whose enumerators Python passes by name.
template <class Field>
concept Named = requires(Field field) { names_of(field); };

/// An operation that declares `kTakesBytes` may be given uint8 tensors. To any other they mean
/// nothing, outside packed weights.
template <class Arguments>
concept TakesBytes = Op<Arguments>::kTakesBytes;

/// The `Kind`, in python/tilewright/_parameters.py, of each type that a field may have.
template <class Field>
constexpr const char* kKind = nullptr;
// clang-format off
template <> inline constexpr auto kKind<TensorView> = "TENSOR";
template <> inline constexpr auto kKind<std::optional<TensorView>> = "OPTIONAL_TENSOR";
template <> inline constexpr auto kKind<Scale> = "SCALE";
template <> inline constexpr auto kKind<double> = "NUMBER";
template <> inline constexpr auto kKind<std::optional<double>> = "OPTIONAL_NUMBER";
template <> inline constexpr auto kKind<std::int64_t> = "INTEGER";
template <> inline constexpr auto kKind<std::optional<std::int64_t>> = "OPTIONAL_INTEGER";
template <> inline constexpr auto kKind<bool> = "FLAG";
template <> inline constexpr auto kKind<std::optional<bool>> = "FLAG";
template <> inline constexpr auto kKind<Window> = "WINDOW";
template <> inline constexpr auto kKind<Block> = "BLOCK";
template <> inline constexpr auto kKind<Weights> = "WEIGHTS";
template <> inline constexpr auto kKind<DType> = "DTYPE";
template <> inline constexpr auto kKind<OutputType> = "OPTIONAL_DTYPE";
template <Named Field> constexpr const char* kKind<Field> = "NAME";
// clang-format on

/// A visitor of fields. It takes a value for each input, a flag for each optional output, and then
/// `out` and `backend`. An output that is not given is allocated, or for described tensors only
/// described. Under kAny and kDescribed, `out` may be just the type of a new one.
class Reader {
 public:
  Reader(Values values, Tensors accepted);

  template <class Arguments>
  Arguments read() {
    Arguments arguments;
    takes_bytes_ = TakesBytes<Arguments>;
    Op<Arguments>::fields(arguments, *this);
    return arguments;
  }

  void operator()(Input /*role*/, std::string_view name, auto&& field) {
    read(next(), name, field);
  }

  void operator()(Written /*role*/, std::string_view name, auto& field) {
    PyObject* object = next();
    read(object, name, field);
    if (object != Py_None) written_.push_back(object);
  }

  void operator()(Output /*role*/, std::string_view /*name*/, TensorView& view, auto layout) {
    if (!take_out(view)) make(view, layout());
  }

  void operator()(Output role, std::string_view name, std::optional<TensorView>& view,
                  auto layout) {
    if (read_flag(next(), name)) (*this)(role, name, view.emplace(), layout);
  }

  /// Those of the first tensor.
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }

  [[nodiscard]] PyObject* out() const { return values_[values_.size() - 2]; }
  [[nodiscard]] std::string_view backend() const { return read_text(values_.back(), "backend"); }

  /// The caller's tensors that the call writes, and all of its outputs.
  [[nodiscard]] const std::vector<PyObject*>& written() const { return written_; }
  [[nodiscard]] const std::vector<Object>& outputs() const { return outputs_; }

 private:
  PyObject* next();

  void read(PyObject* object, std::string_view name, TensorView& view);
  void read(PyObject* object, std::string_view name, Scale& scale);
  void read(PyObject* object, std::string_view name, Weights weights);
  static void read(PyObject* object, std::string_view name, double& number);
  static void read(PyObject* object, std::string_view name, Block block);

  template <class Field>
  void read(PyObject* object, std::string_view name, Field& field) {
    if constexpr (std::is_same_v<Field, bool> || std::is_same_v<Field, std::optional<bool>>) {
      field = read_flag(object, name);
    } else if constexpr (std::is_same_v<Field, std::int64_t>) {
      field = read_integer(object, name);
    } else if constexpr (std::is_same_v<Field, DType>) {
      field = read_dtype(object, name);
    } else if constexpr (Named<Field>) {
      field = static_cast<Field>(choose(object, name, names_of(field)));
    } else if constexpr (std::is_same_v<Field, OutputType>) {
      read(object, name, out_dtype_);
    } else if constexpr (std::is_same_v<Field, Window>) {
      if (object != Py_None) read(object, name, std::tie(field.left, field.right));
    } else if (object != Py_None) {
      read(object, name, field.emplace());
    }
  }

  /// The index of the name that was given. Python spells "none" as None.
  static std::size_t choose(PyObject* object, std::string_view name,
                            std::span<const std::string_view> choices);

  bool take_out(TensorView& view);
  void make(TensorView& view, const OutputLayout& layout);
  [[nodiscard]] Object describe(const OutputLayout& layout, DType dtype) const;

  Values values_;
  Tensors accepted_;
  std::size_t position_ = 0;
  bool takes_bytes_ = false;
  Device device_;
  DType dtype_{};
  std::optional<DType> out_dtype_;
  std::vector<PyObject*> written_;
  std::vector<Object> outputs_;
  std::vector<std::pair<const TensorView*, std::string_view>> described_;  ///< With their names.
};

}  // namespace tilewright::python
