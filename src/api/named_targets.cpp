#include "api/named_targets.h"

#include <algorithm>
#include <array>
#include <string>

#include "core/reject.h"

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
constexpr Target kL40{.sm = 89, .processors = 142, .shared_memory = 99 * kKibibyte};
constexpr Target kH100{.sm = 90, .processors = 132, .shared_memory = 227 * kKibibyte};
constexpr Target kB200{.sm = 100, .processors = 148, .shared_memory = 227 * kKibibyte};
constexpr Target kRtx5090{.sm = 120, .processors = 170, .shared_memory = 99 * kKibibyte};

constexpr std::array<NamedTarget, 9> kGpus{{
    {.name = "80", .target = kA100},
    {.name = "86", .target = kA40},
    {.name = "89", .target = kL40},
    {.name = "90", .target = kH100},
    {.name = "90a", .target = kH100},
    {.name = "100", .target = kB200},
    {.name = "100a", .target = kB200},
    {.name = "100f", .target = kB200},
    {.name = "120", .target = kRtx5090},
}};

/// A fake tensor may claim a GPU that this process does not have.
bool is_present([[maybe_unused]] Device device, [[maybe_unused]] int sm) {
#if TILEWRIGHT_WITH_CUDA
  return device.kind == Device::Kind::kCuda && device.index >= 0 &&
         device.index < cuda::device_count() && cuda::target_of(device.index).sm == sm;
#else
  return false;
#endif
}

}  // namespace

Setting setting_for(Device device, const Context& context, std::string_view target) {
  if (target.empty()) return setting_for(device, context);
  if (target == "cpu") return setting_for(Device::cpu(), context);
  const auto* named = std::ranges::find(kGpus, target, &NamedTarget::name);
  if (named == kGpus.end()) {
    std::string names;
    for (const NamedTarget& gpu : kGpus) names.append("\"").append(gpu.name).append("\", ");
    reject("target_sm is \"", target, "\", but must be ", names, "or \"cpu\"");
  }
  Setting setting = is_present(device, named->target.sm) ? setting_for(device, context)
                                                         : Setting{.device = Device::cuda(),
                                                                   .target = named->target,
                                                                   .backend = context.backend,
                                                                   .at_hand = false};
  // As for nvcc, a bare number asks for code that later GPUs can run too.
  setting.arch_specific = target.ends_with('a');
  return setting;
}

}  // namespace tilewright
