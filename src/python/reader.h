// Turns the positional arguments of a call from Python into the types of the public API.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <optional>
#include <string_view>

#include "tilewright/attention.h"
#include "tilewright/context.h"
#include "tilewright/tensor.h"

namespace tilewright::python {

namespace ffi = tvm::ffi;

/// Each method takes the next argument. A wrong kind of object throws without a name: Python, which
/// knows the object's type, words that error.
class Reader {
 public:
  explicit Reader(ffi::PackedArgs arguments) : arguments_(arguments) {}

  TensorView tensor(std::string_view name);
  std::optional<TensorView> optional_tensor(std::string_view name);
  Scale scale(std::string_view name);
  AttentionOptions attention_options();

  /// Runs on the caller's stream and allocator for the first tensor's device. It refers to this
  /// reader, which keeps the workspace.
  Context context();

 private:
  ffi::AnyView next() { return arguments_[position_++]; }
  bool skip_none();
  Window window();

  ffi::PackedArgs arguments_;
  int position_ = 0;
  std::optional<DLDevice> device_;
  ffi::String backend_;
  ffi::Tensor workspace_;
};

}  // namespace tilewright::python
