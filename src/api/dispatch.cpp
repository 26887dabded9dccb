#include "api/dispatch.h"

#include <map>
#include <set>

#include "core/reject.h"

namespace tilewright {

std::string_view name_of(Backend backend) {
  switch (backend) {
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

void reject_all(const std::vector<Refusal>& refusals, std::string_view backend, Device device) {
  // A family of kernels often shares one reason, which is worth reading once.
  std::map<std::string_view, std::vector<std::string_view>> names_by_reason;
  std::set<std::string_view> backends;
  for (const auto& [info, reason] : refusals) {
    backends.insert(name_of(info->backend));
    if (!reason.empty()) names_by_reason[reason].emplace_back(info->name);
  }

  std::string text;
  if (names_by_reason.empty()) {
    for (const std::string_view name : backends) text.append("\"").append(name).append("\", ");
    reject("backend is \"", backend, "\", but for this call on ", device, " it must be ", text,
           "or the name of an operator");
  }
  for (const auto& [reason, names] : names_by_reason) {
    text.append("\n  ").append(names.front());
    if (names.size() > 1)
      text.append(" and ").append(std::to_string(names.size() - 1)).append(" more");
    text.append(": ").append(reason);
  }
  if (backend.empty()) reject("no operator supports this call on ", device, ':', text);
  reject("backend is \"", backend, "\", which does not support this call on ", device, ':', text);
}

}  // namespace tilewright
