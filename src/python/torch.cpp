#include "python/torch.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "tilewright/error.h"

namespace tilewright::python::torch {
namespace {

struct KnownType {
  DLDataTypeCode code;
  DType dtype;
};

constexpr std::array<KnownType, 11> kKnownTypes{{
    {.code = kDLBfloat, .dtype = DType::kBFloat16},
    {.code = kDLFloat, .dtype = DType::kFloat16},
    {.code = kDLFloat, .dtype = DType::kFloat32},
    {.code = kDLInt, .dtype = DType::kInt32},
    {.code = kDLInt, .dtype = DType::kInt64},
    {.code = kDLFloat8_e4m3fn, .dtype = DType::kFloat8E4M3},
    {.code = kDLFloat8_e5m2, .dtype = DType::kFloat8E5M2},
    {.code = kDLBool, .dtype = DType::kBool},
    {.code = kDLInt, .dtype = DType::kInt8},
    {.code = kDLFloat, .dtype = DType::kFloat64},
    {.code = kDLFloat8_e8m0fnu, .dtype = DType::kFloat8E8M0},
}};

/// torch.<path>, where the path may have dots.
Object find(const std::string& path) {
  return call(import_from("pkgutil", "resolve_name"), text("torch:" + path).get());
}

/// Null if this build of torch lacks it.
Object find_optional(const std::string& path) {
  try {
    return find(path);
  } catch (const PythonError&) {
    PyErr_Clear();
    return nullptr;
  }
}

const DLPackExchangeAPI* find_exchange() {
  const Object capsule = find("Tensor.__dlpack_c_exchange_api__");
  auto* header = static_cast<DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  if (header == nullptr) throw PythonError();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  if (header == nullptr) throw std::runtime_error("this torch does not offer DLPack 1");
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

struct Handles {
  const DLPackExchangeAPI* exchange = find_exchange();
  Object tensor = find("Tensor");
  Object parameter = find("nn.Parameter");
  Object is_neg = find("Tensor.is_neg");
  Object requires_grad = own(PyUnicode_InternFromString("requires_grad"));
  Object new_empty_strided = find("Tensor.new_empty_strided");
  Object is_grad_enabled = find("is_grad_enabled");
  Object get_num_threads = find("get_num_threads");
  Object out_of_memory_error = find("OutOfMemoryError");
  Object is_tracing = find_optional("_C._is_tracing");  ///< torch is retiring torch.jit.
  Object dispatch_modes = find("_C._len_torch_dispatch_stack");
  Object increment_version = find("_C._increment_version");
  Object count_gpus = find("cuda.device_count");
  Object current_gpu = find_optional("_C._cuda_getDevice");
  Object empty_on_current_gpu = find_optional("_C._dynamo.guards._empty_strided_cuda");
  std::array<Object, kKnownTypes.size()> dtypes;  ///< By DType.

  Handles() {
    for (const KnownType& known : kKnownTypes) {
      dtypes.at(static_cast<int>(known.dtype)) = find(std::string(name_of(known.dtype)));
    }
  }
};

/// Never destroyed, as static objects outlive the interpreter.
const Handles* handles = nullptr;

bool is_true(const Object& flag) { return flag.get() == Py_True; }
int to_int(const Object& number) { return static_cast<int>(PyLong_AsLong(number.get())); }
PyTypeObject* as_type(const Object& type) { return reinterpret_cast<PyTypeObject*>(type.get()); }

Object to_tuple(const std::array<std::int64_t, TensorView::kMaxRank>& values, int rank) {
  return tuple_of(std::span(values).first(rank),
                  [](std::int64_t value) { return own(PyLong_FromLongLong(value)); });
}

std::byte* address_of(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

/// Compiled graphs allocate with a function that skips torch's argument parser and dispatcher. It
/// knows only the current GPU.
bool can_allocate_quickly(Device device) {
  if (device.kind != Device::Kind::kCuda || !handles->empty_on_current_gpu || !handles->current_gpu)
    return false;
  // There is a tensor on a GPU, so torch has CUDA and has counted its devices for good.
  static int gpus = 0;
  if (gpus == 0) gpus = to_int(call(handles->count_gpus));
  return gpus == 1 || to_int(call(handles->current_gpu)) == device.index;
}

}  // namespace

void connect() { handles = new Handles(); }

bool is_recording() {
  return to_int(call(handles->dispatch_modes)) != 0 ||
         (handles->is_tracing && is_true(call(handles->is_tracing)));
}

bool is_grad_enabled() { return is_true(call(handles->is_grad_enabled)); }

bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, as_type(handles->tensor)); }

bool is_plain_tensor(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return (type == as_type(handles->tensor) || type == as_type(handles->parameter)) &&
         !is_true(call(handles->is_neg, object));
}

bool requires_grad(PyObject* tensor) {
  return is_true(own(PyObject_GetAttr(tensor, handles->requires_grad.get())));
}

std::optional<TensorView> view_of(PyObject* tensor, std::string_view name) {
  DLTensor found;
  if (handles->exchange->dltensor_from_py_object_no_sync(tensor, &found) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const auto* type = std::ranges::find_if(kKnownTypes, [&](const KnownType& known) {
    return found.dtype.code == known.code && found.dtype.bits == 8 * size_of(known.dtype);
  });
  if (type == kKnownTypes.end() || found.dtype.lanes != 1) return std::nullopt;
  const bool on_gpu = found.device.device_type == kDLCUDA;
  if (!on_gpu && found.device.device_type != kDLCPU) return std::nullopt;
  if (found.ndim > TensorView::kMaxRank) {
    throw InvalidArgument(std::string(name) + " has " + std::to_string(found.ndim) +
                          " dimensions, but no call takes more than 4");
  }
  TensorView view{.data = address_of(found),
                  .dtype = type->dtype,
                  .device = on_gpu ? Device::cuda(found.device.device_id) : Device::cpu(),
                  .rank = found.ndim};
  std::copy_n(found.shape, found.ndim, view.shape.begin());
  std::copy_n(found.strides, found.ndim, view.strides.begin());
  return view;
}

std::optional<DType> dtype_of(PyObject* object) {
  for (const KnownType& known : kKnownTypes) {
    if (handles->dtypes[static_cast<int>(known.dtype)].get() == object) return known.dtype;
  }
  return std::nullopt;
}

Object allocate(TensorView& view, PyObject* neighbour) {
  const Object shape = to_tuple(view.shape, view.rank);
  const Object strides = to_tuple(view.strides, view.rank);
  PyObject* dtype = handles->dtypes[static_cast<int>(view.dtype)].get();
  Object tensor = can_allocate_quickly(view.device)
                      ? call(handles->empty_on_current_gpu, shape.get(), strides.get(), dtype)
                      : own(PyObject_Call(handles->new_empty_strided.get(),
                                          build("OOO", neighbour, shape.get(), strides.get()).get(),
                                          build("{sO}", "dtype", dtype).get()));
  DLTensor made;
  if (handles->exchange->dltensor_from_py_object_no_sync(tensor.get(), &made) != 0) {
    throw PythonError();
  }
  view.data = address_of(made);
  return tensor;
}

void mark_written(const Object& tensors) { call(handles->increment_version, tensors.get()); }

void* current_stream(Device gpu) {
  void* stream = nullptr;
  if (handles->exchange->current_work_stream(kDLCUDA, gpu.index, &stream) != 0) throw PythonError();
  return stream;
}

int cpu_threads() { return to_int(call(handles->get_num_threads)); }

PyObject* out_of_memory_error() { return handles->out_of_memory_error.get(); }

void* Workspace::allocate(std::size_t bytes, Device device) {
  auto size = static_cast<std::int64_t>(bytes);
  DLTensor prototype{
      .device = {.device_type = device.kind == Device::Kind::kCuda ? kDLCUDA : kDLCPU,
                 .device_id = device.index},
      .ndim = 1,
      .dtype = {.code = kDLUInt, .bits = 8, .lanes = 1},
      .shape = &size};
  std::string failure;
  const auto note = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  DLManagedTensorVersioned* tensor = nullptr;
  if (handles->exchange->managed_tensor_allocator(&prototype, &tensor, &failure, note) != 0) {
    throw OutOfMemory(failure);
  }
  tensor_.reset(tensor);
  return address_of(tensor->dl_tensor);
}

void Workspace::GiveBack::operator()(DLManagedTensorVersioned* tensor) const {
  tensor->deleter(tensor);
}

}  // namespace tilewright::python::torch
