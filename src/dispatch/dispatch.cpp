#include "dispatch/dispatch.h"

#include <map>
#include <set>

#include "core/reject.h"

namespace tilewright {

std::string_view name_of(Backend backend) {
  switch (backend) {
    case Backend::kBlackwell:
      return "blackwell";
    case Backend::kHopper:
      return "hopper";
    case Backend::kPortable:
      return "portable";
    case Backend::kCpu:
      return "cpu";
    case Backend::kReference:
      return "reference";
  }
  return "unknown";
}

std::vector<std::string> summarise(const std::vector<Refusal>& refusals) {
  std::map<std::string_view, std::vector<std::string_view>> names_by_reason;
  for (const auto& [info, reason] : refusals) {
    if (!reason.empty()) names_by_reason[reason].emplace_back(info->name);
  }
  std::vector<std::string> lines;
  for (const auto& [reason, names] : names_by_reason) {
    std::string& line = lines.emplace_back(names.front());
    if (names.size() > 1)
      line.append(" and ").append(std::to_string(names.size() - 1)).append(" more");
    line.append(": ").append(reason);
  }
  return lines;
}

void reject_all(const std::vector<Refusal>& refusals, std::string_view backend, Device device) {
  const bool on_gpu = device.kind == Device::Kind::kCuda && !refusals.empty();
  for (const Generation& generation : kGenerations) {
    const bool is_named = backend.substr(0, backend.find('.')) == name_of(generation.backend);
    if (on_gpu && is_named && !generation.is_built) {
      reject("backend is \"", backend, "\", but ", missing_code(generation.sm));
    }
  }
  std::string text;
  for (const std::string& line : summarise(refusals)) text.append("\n  ").append(line);
  if (text.empty()) {
    std::set<std::string_view> backends;
    for (const Refusal& refusal : refusals) backends.insert(name_of(refusal.info->backend));
    for (const std::string_view name : backends) text.append("\"").append(name).append("\", ");
    reject("backend is \"", backend, "\", but for this call on ", device, " it must be ", text,
           "or the name of an operator");
  }
  if (backend.empty()) reject("no operator supports this call on ", device, ':', text);
  reject("backend is \"", backend, "\", which does not support this call on ", device, ':', text);
}

}  // namespace tilewright
