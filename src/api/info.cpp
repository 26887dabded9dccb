#include "tilewright/info.h"

#include <algorithm>
#include <string>
#include <vector>

#include "cpu/instruction_set.h"
#include "dispatch/dispatch.h"
#include "ops/attention/op.h"

namespace tilewright {
namespace {

/// Asks the operators themselves, about a problem so plain that a back end which refuses it has
/// no use on the device.
std::vector<std::string> backends_on(Device device, const Target& target) {
  constexpr int kSize = 128;
  const Strided tile{.row = kSize, .dtype = DType::kBFloat16};
  AttentionProblem problem;
  problem.batch = problem.heads = problem.kv_heads = 1;
  problem.dim = problem.value_dim = problem.q_rows = problem.kv_rows = kSize;
  problem.q = problem.k = problem.v = problem.out = tile;

  std::vector<std::string> names;
  for (const auto& candidate : operators_on<AttentionProblem>(device.kind)) {
    const std::string name(name_of(candidate->info().backend));
    if (candidate->refusal(problem, target).empty() && std::ranges::count(names, name) == 0) {
      names.push_back(name);
    }
  }
  return names;
}

DeviceInfo describe(Device device, const std::string& name) {
  const Target target = target_for(device, {});
  return {.device = device,
          .name = name,
          .sm = target.sm,
          .processors = target.processors,
          .backends = backends_on(device, target)};
}

}  // namespace

BuildInfo build_info() {
  return {.version = TILEWRIGHT_VERSION,
          .compiler = TILEWRIGHT_COMPILER,
          .cuda_version = TILEWRIGHT_CUDA_VERSION,
          .cuda_architectures = TILEWRIGHT_CUDA_ARCHITECTURES,
          .cpu_instruction_set = std::string(cpu::instruction_set())};
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found{describe(Device::cpu(), "CPU")};
#if TILEWRIGHT_WITH_CUDA
  for (int index = 0; index < cuda::device_count(); ++index) {
    found.push_back(describe(Device::cuda(index), cuda::device_name(index)));
  }
#endif
  return found;
}

}  // namespace tilewright
