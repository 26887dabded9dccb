#include "tilewright/selftest.h"

#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "selftest/form.h"

namespace tilewright {
namespace {

std::vector<stages::Form> forms_on(Device device) {
  target_for(device, {});  // Throws for a GPU that is out of reach.
#if TILEWRIGHT_WITH_CUDA
  if (device.kind == Device::Kind::kCuda) return stages::gpu_forms(device.index);
#endif
  return stages::cpu_forms();
}

}  // namespace

std::vector<std::string> selftest_forms(Device device) {
  std::vector<std::string> names;
  for (const stages::Form& form : forms_on(device)) names.push_back(form.name);
  return names;
}

std::vector<SelfTestResult> selftest(Device device, std::string_view form) {
  for (const stages::Form& candidate : forms_on(device)) {
    if (candidate.name == form) return stages::check(candidate);
  }
  reject("the self-test has no form '", form, "' on ", device);
}

}  // namespace tilewright
