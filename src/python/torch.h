// All that the binding needs from torch. Tensors, streams and workspace come through DLPack's C
// exchange API, storage sizes through torch's stable C API, and the rest through Python objects, so
// one build serves every version of torch.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "python/object.h"
#include "tilewright/context.h"
#include "tilewright/tensor.h"

struct DLManagedTensorVersioned;

namespace tilewright::python::torch {

/// Finds torch's functions. The module calls this when it is imported.
void connect();

/// Whether a tracer, a mode or forward-mode AD wants to see each operator.
bool is_watching();
bool is_grad_enabled();

/// The type that operands on this device are cast to, if autocast is on there.
std::optional<DType> autocast_type(Device device);

/// Whether the dispatcher may succeed where a direct call has failed: autocast casts operands, and
/// a torch.func transform hides new tensors' memory. If so, any Python exception is cleared.
bool forgive_failure();

bool is_tensor(PyObject* object);
/// Whether this is a Tensor or a Parameter, not a subclass, and its memory holds its values.
bool is_plain_tensor(PyObject* object);
bool requires_grad(PyObject* tensor);

/// Nothing, if the tensor has a layout, a device or a type that no call takes, or if its storage
/// does not hold all of its elements.
std::optional<TensorView> view_of(PyObject* tensor, std::string_view name);

/// Nothing, unless the object is a torch.dtype that some call takes.
std::optional<DType> dtype_of(PyObject* object);
PyObject* dtype_object(DType dtype);

/// A new tensor of the view's type, shape and strides, on its device, where `neighbour` is too.
/// The view receives its address.
Object allocate(TensorView& view, PyObject* neighbour);

/// Tells autograd that each tensor of a tuple has changed.
void mark_written(const Object& tensors);

int cpu_threads();

/// The class torch.OutOfMemoryError.
PyObject* out_of_memory_error();

class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Memory from torch's allocator, which needs no GIL. It goes back with its kernel perhaps still
/// queued. That is safe because torch reuses a block only for later work on the same stream.
class Workspace {
 public:
  /// Throws OutOfMemory.
  void* allocate(std::size_t bytes, Device device);

 private:
  struct GiveBack {
    void operator()(DLManagedTensorVersioned* tensor) const;
  };
  std::unique_ptr<DLManagedTensorVersioned, GiveBack> tensor_;
};

/// With torch's current stream or its number of threads.
Context context_for(Device device, std::string_view backend, Workspace& workspace);

}  // namespace tilewright::python::torch
