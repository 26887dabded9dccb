#include "python/torch.h"

#include <dlfcn.h>
#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "core/overlap.h"
#include "tilewright/error.h"

namespace tilewright::python::torch {
namespace {

struct KnownType {
  DLDataTypeCode code;
  DType dtype;
};

constexpr std::array<KnownType, 12> kKnownTypes{{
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
    {.code = kDLUInt, .dtype = DType::kUInt8},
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

PyTypeObject* as_type(const Object& type) { return reinterpret_cast<PyTypeObject*>(type.get()); }

// Each call asks torch a dozen questions, and the interpreter's way to the C function behind each
// costs as much as the answer. So the two classes below look that function up once.

/// A built-in function that takes no arguments.
class Query {
 public:
  explicit Query(Object function) : function_(std::move(function)) {
    if (function_ && PyCFunction_Check(function_.get()) &&
        PyCFunction_GetFlags(function_.get()) == METH_NOARGS) {
      entry_ = PyCFunction_GetFunction(function_.get());
      self_ = PyCFunction_GetSelf(function_.get());
    }
  }

  explicit operator bool() const { return function_ != nullptr; }
  Object operator()() const { return entry_ ? own(entry_(self_, nullptr)) : call(function_); }

 private:
  Object function_;
  PyCFunction entry_ = nullptr;
  PyObject* self_ = nullptr;
};

/// A property of tensors.
class Property {
 public:
  explicit Property(std::string_view name)
      : entry_(static_cast<PyGetSetDef*>(
            PyType_GetSlot(as_type(find("_C.TensorBase")), Py_tp_getset))) {
    while (entry_->name != nullptr && entry_->name != name) ++entry_;
    if (entry_->name == nullptr) throw std::runtime_error("tensors lack " + std::string(name));
  }

  Object operator()(PyObject* tensor) const { return own(entry_->get(tensor, entry_->closure)); }

 private:
  const PyGetSetDef* entry_;
};

/// Where a Python tensor holds its at::Tensor, in words from the start of the object. An at::Tensor
/// is one pointer, which Python knows as `_cdata`.
std::size_t find_handle() {
  const Object sample = call(find("Tensor"));
  const void* wanted = PyLong_AsVoidPtr(Property("_cdata")(sample.get()).get());
  const std::span words(reinterpret_cast<void**>(sample.get()),
                        PyLong_AsSize_t(find("_C.TensorBase.__basicsize__").get()) / sizeof(void*));
  const auto found = std::ranges::find(words, wanted);
  if (found == words.end()) throw std::runtime_error("this torch hides its tensors' handles");
  return found - words.begin();
}

/// A function that libtorch exports, or null.
template <class Function>
Function* find_symbol(const char* name) {
  return reinterpret_cast<Function*>(
      dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), name));
}

/// A function of torch's stable C API that gives a number about a tensor.
using TensorNumber = std::int32_t(void* handle, std::int64_t* number);

TensorNumber* find_stable(const char* name) {
  auto* function = find_symbol<TensorNumber>(name);
  if (function == nullptr) throw std::runtime_error(std::string("this torch lacks ") + name);
  return function;
}

struct Handles {
  const DLPackExchangeAPI* exchange = find_exchange();
  Object tensor = find("Tensor");
  Object parameter = find("nn.Parameter");
  Object is_neg = find("Tensor.is_neg");
  /// at::native::is_neg. Unlike the method, it does not drop the GIL and take it again.
  bool (*native_is_neg)(void* handle) =
      find_symbol<bool(void*)>("_ZN2at6native6is_negERKNS_6TensorE");
  Property requires_grad{"requires_grad"};
  std::size_t handle = find_handle();
  TensorNumber* storage_bytes = find_stable("aoti_torch_get_storage_size");
  TensorNumber* storage_offset = find_stable("aoti_torch_get_storage_offset");
  Object new_empty_strided = find("Tensor.new_empty_strided");
  Query is_grad_enabled{find("is_grad_enabled")};
  Query get_num_threads{find("get_num_threads")};
  Object out_of_memory_error = find("OutOfMemoryError");
  Query is_tracing{find_optional("_C._is_tracing")};  ///< torch is retiring torch.jit.
  Query dispatch_modes{find("_C._len_torch_dispatch_stack")};
  Query has_function_mode{find("_C._is_torch_function_mode_enabled")};
  Query function_modes{find("_C._len_torch_function_stack")};
  Object function_mode_at = find("_C._get_function_stack_at");
  Object device_mode = import_from("torch.utils._device", "DeviceContext");
  Object forward_ad = find("autograd.forward_ad.__dict__");
  Object dual_level = own(PyUnicode_InternFromString("_current_level"));
  Query is_any_autocast_enabled{find("_C._is_any_autocast_enabled")};
  Query is_transforming{find("_C._are_functorch_transforms_active")};
  Object is_autocast_enabled = find("is_autocast_enabled");
  Object get_autocast_dtype = find("get_autocast_dtype");
  Object increment_version = find("_C._increment_version");
  Object count_gpus = find("cuda.device_count");
  Query current_gpu{find_optional("_C._cuda_getDevice")};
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

Object to_tuple(const std::array<std::int64_t, TensorView::kMaxRank>& values, int rank) {
  return tuple_of(std::span(values).first(rank),
                  [](std::int64_t value) { return own(PyLong_FromLongLong(value)); });
}

std::byte* address_of(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

void* handle_of(PyObject* tensor) { return reinterpret_cast<void**>(tensor) + handles->handle; }

bool is_neg(PyObject* tensor) {
  return handles->native_is_neg != nullptr ? handles->native_is_neg(handle_of(tensor))
                                           : is_true(call(handles->is_neg, tensor));
}

/// Not once the storage has been freed or shrunk, nor in torch.func.functionalize's wrappers.
bool is_in_storage(PyObject* tensor, const TensorView& view) {
  if (is_empty(view)) return true;
  std::int64_t bytes = 0;
  std::int64_t first = 0;
  if (handles->storage_bytes(handle_of(tensor), &bytes) != 0 ||
      handles->storage_offset(handle_of(tensor), &first) != 0) {
    return false;
  }
  std::int64_t last = first;
  for (int axis = 0; axis < view.rank; ++axis) last += (view.shape[axis] - 1) * view.strides[axis];
  const int size = size_of(view.dtype);
  return (last + 1) * size <= bytes && reinterpret_cast<std::intptr_t>(view.data) != first * size;
}

/// torch.set_default_device installs a mode too, which changes only calls that have no tensor.
bool has_function_mode() {
  if (!is_true(handles->has_function_mode())) return false;
  return to_int(handles->function_modes()) != 1 ||
         Py_TYPE(call(handles->function_mode_at, build("i", 0).get()).get()) !=
             as_type(handles->device_mode);
}

bool is_in_dual_level() {
  PyObject* level = PyDict_GetItemWithError(handles->forward_ad.get(), handles->dual_level.get());
  return level == nullptr || PyLong_AsLong(level) >= 0;
}

/// Compiled graphs allocate with a function that skips torch's argument parser and dispatcher. It
/// knows only the current GPU.
bool can_allocate_quickly(Device device) {
  if (device.kind != Device::Kind::kCuda || !handles->empty_on_current_gpu || !handles->current_gpu)
    return false;
  // There is a tensor on a GPU, so torch has CUDA and has counted its devices for good.
  static int gpus = 0;
  if (gpus == 0) gpus = to_int(call(handles->count_gpus));
  return gpus == 1 || to_int(handles->current_gpu()) == device.index;
}

}  // namespace

void connect() { handles = new Handles(); }

bool is_watching() {
  return to_int(handles->dispatch_modes()) != 0 || has_function_mode() || is_in_dual_level() ||
         (handles->is_tracing && is_true(handles->is_tracing()));
}

bool is_grad_enabled() { return is_true(handles->is_grad_enabled()); }

std::optional<DType> autocast_type(Device device) {
  if (!is_true(handles->is_any_autocast_enabled())) return std::nullopt;
  const Object kind = text(device.kind == Device::Kind::kCuda ? "cuda" : "cpu");
  if (!is_true(call(handles->is_autocast_enabled, kind.get()))) return std::nullopt;
  return dtype_of(call(handles->get_autocast_dtype, kind.get()).get());
}

bool forgive_failure() {
  PyObject *type = nullptr, *error = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  const bool forgiven =
      is_true(handles->is_any_autocast_enabled()) || is_true(handles->is_transforming());
  PyErr_Restore(type, error, traceback);
  if (forgiven) PyErr_Clear();
  return forgiven;
}

bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, as_type(handles->tensor)); }

bool is_plain_tensor(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return (type == as_type(handles->tensor) || type == as_type(handles->parameter)) &&
         !is_neg(object);
}

bool requires_grad(PyObject* tensor) { return is_true(handles->requires_grad(tensor)); }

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
  if (!is_in_storage(tensor, view)) return std::nullopt;
  return view;
}

std::optional<DType> dtype_of(PyObject* object) {
  for (const KnownType& known : kKnownTypes) {
    if (dtype_object(known.dtype) == object) return known.dtype;
  }
  return std::nullopt;
}

PyObject* dtype_object(DType dtype) { return handles->dtypes[static_cast<int>(dtype)].get(); }

Object allocate(TensorView& view, PyObject* neighbour) {
  const Object shape = to_tuple(view.shape, view.rank);
  const Object strides = to_tuple(view.strides, view.rank);
  PyObject* dtype = dtype_object(view.dtype);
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

Context context_for(Device device, std::string_view backend, Workspace& workspace) {
  // Two words of captures fit inside a std::function, which then allocates nothing.
  Context context{.allocate = [&workspace, device](
                                  std::size_t bytes) { return workspace.allocate(bytes, device); },
                  .backend = backend};
  if (device.kind == Device::Kind::kCpu) {
    context.threads = cpu_threads();
  } else if (handles->exchange->current_work_stream(kDLCUDA, device.index, &context.stream) != 0) {
    throw PythonError();
  }
  return context;
}

int cpu_threads() { return to_int(handles->get_num_threads()); }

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
