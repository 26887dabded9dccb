// The extension module, and its functions that describe and test the build.
#include <string>

#include "python/function.h"
#include "python/object.h"
#include "python/operations.h"
#include "python/reader.h"
#include "python/torch.h"
#include "python/tuning.h"
#include "tilewright/tilewright.h"

namespace tilewright::python {
namespace {

Object describe_build() {
  const BuildInfo info = build_info();
  return record({{"version", text(info.version)},
                 {"compiler", text(info.compiler)},
                 {"cuda_version", text(info.cuda_version)},
                 {"cuda_architectures", text(info.cuda_architectures)},
                 {"cuda_ptx", text(info.cuda_ptx)},
                 {"never_run", tuple_of(info.never_run, text)},
                 {"cpu_instruction_set", text(info.cpu_instruction_set)}});
}

Object describe_devices() {
  return tuple_of(devices(), [](const DeviceInfo& info) {
    const bool is_cpu = info.device.kind == Device::Kind::kCpu;
    return record({{"device", text(is_cpu ? "cpu" : "cuda:" + std::to_string(info.device.index))},
                   {"name", text(info.name)},
                   {"sm", build("i", info.sm)},
                   {"processors", build("i", info.processors)},
                   {"backends", tuple_of(info.backends, text)},
                   {"machine_code", build("i", info.machine_code)},
                   {"needs_ptx", share(info.needs_ptx ? Py_True : Py_False)},
                   {"never_run", tuple_of(info.never_run, text)}});
  });
}

Object list_targets() { return tuple_of(target_names(), text); }

/// The self-test names a device by the index of its GPU, or by -1 for the CPU.
Device device_at(PyObject* gpu) {
  const auto index = static_cast<int>(read_integer(gpu, "gpu"));
  return index < 0 ? Device::cpu() : Device::cuda(index);
}

Object list_selftest_forms(PyObject* gpu) { return tuple_of(selftest_forms(device_at(gpu)), text); }

Object run_selftest(PyObject* gpu, PyObject* form) {
  return tuple_of(selftest(device_at(gpu), read_text(form, "form")),
                  [](const SelfTestResult& result) {
                    return record({{"stage", text(result.stage)},
                                   {"inputs", text(result.inputs)},
                                   {"error", build("d", result.error)},
                                   {"limit", build("d", result.limit)},
                                   {"passed", share(result.passed() ? Py_True : Py_False)}});
                  });
}

template <auto kFunction>
void add(const Object& module, const char* name) {
  if (PyModule_AddObjectRef(module.get(), name, function<kFunction>(name).get()) != 0) {
    throw PythonError();
  }
}

Object make_module() {
  torch::connect();
  static PyModuleDef definition{
      .m_base = PyModuleDef_HEAD_INIT, .m_name = "tilewright.library", .m_size = -1};
  Object module = own(PyModule_Create(&definition));
  add<operations>(module, "operations");
  add<tuning>(module, "tuning");
  add<describe_build>(module, "build_info");
  add<describe_devices>(module, "devices");
  add<list_targets>(module, "target_names");
  add<list_selftest_forms>(module, "selftest_forms");
  add<run_selftest>(module, "selftest");
  return module;
}

}  // namespace
}  // namespace tilewright::python

PyMODINIT_FUNC PyInit_library() {
  try {
    return tilewright::python::make_module().release();
  } catch (...) {
    tilewright::python::translate_exception(Py_None);
    return nullptr;
  }
}
