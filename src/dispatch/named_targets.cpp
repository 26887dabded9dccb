// Targets by name, so that operators can be listed for a device that is not here.
#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "core/reject.h"
#include "dispatch/discovery.h"
#include "tilewright/error.h"
#include "tilewright/operators.h"

namespace tilewright {
namespace {

struct NamedTarget {
  std::string_view name;
  Target target;
};

constexpr int kKibibyte = 1024;

// Each architecture's best-known card.
constexpr Target kA100{.sm = 80, .processors = 108, .shared_memory = 163 * kKibibyte};
constexpr Target kA40{.sm = 86, .processors = 84, .shared_memory = 99 * kKibibyte};
constexpr Target kOrin{.sm = 87, .processors = 16, .shared_memory = 163 * kKibibyte};
constexpr Target kL40{.sm = 89, .processors = 142, .shared_memory = 99 * kKibibyte};
constexpr Target kH100{.sm = 90, .processors = 132, .shared_memory = 227 * kKibibyte};
constexpr Target kB200{.sm = 100, .processors = 148, .shared_memory = 227 * kKibibyte};
constexpr Target kB300{.sm = 103, .processors = 148, .shared_memory = 227 * kKibibyte};
constexpr Target kThor{.sm = 110, .processors = 20, .shared_memory = 227 * kKibibyte};
constexpr Target kRtx5090{.sm = 120, .processors = 170, .shared_memory = 99 * kKibibyte};
constexpr Target kGb10{.sm = 121, .processors = 48, .shared_memory = 99 * kKibibyte};

constexpr std::array<NamedTarget, 21> kGpus{{
    {.name = "80", .target = kA100},      {.name = "86", .target = kA40},
    {.name = "87", .target = kOrin},      {.name = "89", .target = kL40},
    {.name = "90", .target = kH100},      {.name = "90a", .target = kH100},
    {.name = "100", .target = kB200},     {.name = "100a", .target = kB200},
    {.name = "100f", .target = kB200},    {.name = "103", .target = kB300},
    {.name = "103a", .target = kB300},    {.name = "103f", .target = kB300},
    {.name = "110", .target = kThor},     {.name = "110a", .target = kThor},
    {.name = "110f", .target = kThor},    {.name = "120", .target = kRtx5090},
    {.name = "120a", .target = kRtx5090}, {.name = "120f", .target = kRtx5090},
    {.name = "121", .target = kGb10},     {.name = "121a", .target = kGb10},
    {.name = "121f", .target = kGb10},
}};

/// 0 for a GPU that this process does not have, which a fake tensor may claim.
int sm_of([[maybe_unused]] Device gpu) {
#if TILEWRIGHT_WITH_CUDA
  if (gpu.index >= 0 && gpu.index < cuda::device_count()) return cuda::target_of(gpu.index).sm;
#endif
  return 0;
}

}  // namespace

std::vector<std::string> target_names() {
  std::vector<std::string> names{"cpu"};
  for (const NamedTarget& gpu : kGpus) names.emplace_back(gpu.name);
  return names;
}

Setting setting_for(Device device, const Context& context, std::string_view target) {
  const bool on_gpu = device.kind == Device::Kind::kCuda;
  if (target.empty()) {
    if (!on_gpu || sm_of(device) != 0) return setting_for(device, context);
    throw DeviceError("the tensors are on cuda:" + std::to_string(device.index) +
                      ", which this process or build cannot reach: name a target, such as \"90a\"");
  }
  if (target == "cpu") return setting_for(Device::cpu(), context);
  const auto* named = std::ranges::find(kGpus, target, &NamedTarget::name);
  if (named == kGpus.end()) {
    std::string names;
    for (const NamedTarget& gpu : kGpus) names.append("\"").append(gpu.name).append("\", ");
    reject("target_sm is \"", target, "\", but must be ", names, "or \"cpu\"");
  }
  Setting setting{.device = Device::cuda(),
                  .target = named->target,
                  .backend = context.backend,
                  .follows_tuning = false};
  if (on_gpu && sm_of(device) == named->target.sm) setting = setting_for(device, context);
  // As for nvcc, a bare number asks for code that later GPUs can run too.
  setting.arch_specific = target.ends_with('a');
  return setting;
}

}  // namespace tilewright
