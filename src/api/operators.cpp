#include "tilewright/operators.h"

#include <optional>
#include <type_traits>

#include "dispatch/discovery.h"
#include "ops/all.h"
#include "tilewright/error.h"

namespace tilewright {
namespace {

/// That of the first tensor.
Device device_of(const AnyArguments& any) {
  std::optional<Device> device;
  const auto note = [&](auto /*role*/, const char* /*name*/, const auto& field,
                        auto... /*layout*/) {
    if constexpr (std::is_same_v<decltype(field), const TensorView&>) {
      if (!device) device = field.device;
    }
  };
  std::visit([&]<class Arguments>(const Arguments& each) { Op<Arguments>::fields(each, note); },
             any);
  return device.value_or(Device::cpu());
}

template <class Question>
auto ask(const AnyArguments& any, Question question) {
  return std::visit(
      [&](const auto& arguments) { return question(validate(arguments, Purpose::kDiscovery)); },
      any);
}

}  // namespace

std::vector<OperatorDescription> get_operators(const AnyArguments& arguments,
                                               const Context& context, std::string_view target) {
  const Setting setting = setting_for(device_of(arguments), context, target);
  return ask(arguments, [&](const auto& problem) { return list_operators(problem, setting); });
}

std::vector<std::string> explain(const AnyArguments& arguments, const Context& context,
                                 std::string_view target) {
  const Setting setting = setting_for(device_of(arguments), context, target);
  try {
    return ask(arguments, [&](const auto& problem) { return list_refusals(problem, setting); });
  } catch (const InvalidArgument& error) {
    return {error.what()};
  }
}

std::size_t workspace_size(const AnyArguments& arguments, const Context& context,
                           std::string_view target) {
  const Setting setting = setting_for(device_of(arguments), context, target);
  return ask(arguments, [&](const auto& problem) { return workspace_bytes(problem, setting); });
}

}  // namespace tilewright
