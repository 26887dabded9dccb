#include "api/info.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "core/architectures.h"
#include "cpu/instruction_set.h"
#include "dispatch/dispatch.h"
#include "ops/all.h"
#include "tilewright/operators.h"

namespace tilewright {
namespace {

template <class Arguments>
void add_operators(std::vector<const OperatorInfo*>& found, Device::Kind kind) {
  using Problem = decltype(validate(std::declval<Arguments>()));
  if constexpr (!std::is_null_pointer_v<decltype(kBackends<Problem>)>) {  // moe has none of its
                                                                          // own.
    for (const auto& each : operators_on<Problem>(kind)) found.push_back(&each->info());
  }
}

/// Those of every operation, with the newest generation first.
std::vector<const OperatorInfo*> all_operators(Device::Kind kind) {
  std::vector<const OperatorInfo*> found;
  [&]<class... Arguments>(std::variant<Arguments...>* /*list*/) {
    (add_operators<Arguments>(found, kind), ...);
  }(static_cast<AnyArguments*>(nullptr));
  std::ranges::stable_sort(found, {}, &OperatorInfo::backend);
  return found;
}

void add_once(std::vector<std::string>& names, std::string_view name) {
  if (std::ranges::count(names, name) == 0) names.emplace_back(name);
}

std::string list_machine_code() {
  std::string text;
  for (const int sm : built_architectures().machine_code) {
    const std::string number = std::to_string(sm);
    text.append(text.empty() ? "" : " ").append(number);
    if (std::ranges::count(kGenerations, sm, &Generation::sm) != 0) text += " " + number + "a";
  }
  return text;
}

}  // namespace

BuildInfo build_info() {
  const int ptx = built_architectures().ptx;
  BuildInfo info{.version = TILEWRIGHT_VERSION,
                 .compiler = TILEWRIGHT_COMPILER,
                 .cuda_version = TILEWRIGHT_CUDA_VERSION,
                 .cuda_architectures = list_machine_code(),
                 .cpu_instruction_set = std::string(cpu::instruction_set()),
                 .cuda_ptx = ptx != 0 ? std::to_string(ptx) : ""};
  for (const Device::Kind kind : {Device::Kind::kCuda, Device::Kind::kCpu}) {
    for (const OperatorInfo* each : all_operators(kind)) {
      if (each->never_run) add_once(info.never_run, each->name);
    }
  }
  return info;
}

DeviceInfo describe_device(Device device, const std::string& name, const Target& target) {
  const Architectures& built = built_architectures();
  DeviceInfo info{.device = device,
                  .name = name,
                  .sm = target.sm,
                  .processors = target.processors,
                  .machine_code = built.machine_code_for(target.sm),
                  .needs_ptx = built.needs_ptx(target.sm)};
  if (device.kind == Device::Kind::kCuda && !built.serves(target.sm)) return info;
  for (const OperatorInfo* each : all_operators(device.kind)) {
    if (!architecture_refusal(each->backend, target.sm).empty()) continue;
    add_once(info.backends, name_of(each->backend));
    if (each->never_run) add_once(info.never_run, each->name);
  }
  return info;
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found{
      describe_device(Device::cpu(), "CPU", target_for(Device::cpu(), {}))};
#if TILEWRIGHT_WITH_CUDA
  for (int index = 0; index < cuda::device_count(); ++index) {
    found.push_back(
        describe_device(Device::cuda(index), cuda::device_name(index), cuda::target_of(index)));
  }
#endif
  return found;
}

}  // namespace tilewright
