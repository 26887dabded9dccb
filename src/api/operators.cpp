// Answers questions about a call's operators, from the same candidates that the call chooses among.
#include "tilewright/operators.h"

#include <algorithm>

#include "api/dispatch.h"
#include "api/moe.h"
#include "api/named_targets.h"
#include "core/validate.h"
#include "tilewright/error.h"

namespace tilewright {
namespace {

/// That of the first tensor.
Device device_of(const AnyArguments& any) {
  return std::visit(
      [](const auto& arguments) {
        if constexpr (requires { arguments.q; }) {
          return arguments.q.device;
        } else if constexpr (requires { arguments.k; }) {
          return arguments.k.device;
        } else if constexpr (requires { arguments.a; }) {
          return arguments.a.device;
        } else if constexpr (requires { arguments.x; }) {
          return arguments.x.device;
        } else {
          return arguments.out_a.device;
        }
      },
      any);
}

OperatorDescription describe(const OperatorInfo& info, std::size_t workspace_bytes) {
  return {.name = info.name,
          .backend = std::string(name_of(info.backend)),
          .tile_rows = info.tile_rows,
          .tile_columns = info.tile_columns,
          .tile_depth = info.tile_depth,
          .stages = info.stages,
          .cluster = info.cluster,
          .band = info.band,
          .splits = info.splits,
          .workspace_bytes = workspace_bytes};
}

template <class Problem>
std::vector<OperatorDescription> list(const Problem& problem, const Setting& setting) {
  const Candidates candidates(problem, setting);
  std::vector<OperatorDescription> found;
  for (const auto* candidate : candidates.ranked()) {
    found.push_back(describe(candidate->info(), candidates.workspace_size(*candidate)));
  }
  return found;
}

std::vector<OperatorDescription> list(const MoeProblem& problem, const Setting& setting) {
  const MoeSteps steps(problem, MoePlan::kStandIn);
  const auto for_down = Candidates(steps.down, setting).ranked();
  std::vector<OperatorDescription> found;
  for (const auto* candidate : Candidates(steps.up, setting).ranked()) {
    if (std::ranges::count(for_down, candidate) == 0) continue;
    Setting forced = setting;
    forced.backend = candidate->info().name;
    found.push_back(describe(candidate->info(), MoePlan(problem, forced).workspace_size()));
  }
  return found;
}

template <class Problem>
std::vector<std::string> reasons(const Problem& problem, const Setting& setting) {
  const std::vector<Refusal> refusals = Candidates(problem, setting).refusals();
  if (refusals.empty()) return {"this build of tilewright has no CUDA back end"};
  const auto is_asked = [&](const Refusal& each) {
    return is_allowed(*each.info, setting.backend);
  };
  if (std::ranges::none_of(refusals, is_asked))
    reject_all(refusals, setting.backend, setting.device);
  return summarise(refusals);
}

std::vector<std::string> reasons(const MoeProblem& problem, const Setting& setting) {
  const MoeSteps steps(problem, MoePlan::kStandIn);
  std::vector<std::string> lines = reasons(steps.up, setting);
  for (const std::string& line : reasons(steps.down, setting)) {
    if (std::ranges::count(lines, line) == 0) lines.push_back(line);
  }
  return lines;
}

template <class Problem>
std::size_t bytes(const Problem& problem, const Setting& setting) {
  const Candidates candidates(problem, setting);
  return candidates.workspace_size(candidates.best());
}

std::size_t bytes(const MoeProblem& problem, const Setting& setting) {
  return MoePlan(problem, setting).workspace_size();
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
  return ask(arguments, [&](const auto& problem) { return list(problem, setting); });
}

std::vector<std::string> explain(const AnyArguments& arguments, const Context& context,
                                 std::string_view target) {
  const Setting setting = setting_for(device_of(arguments), context, target);
  try {
    return ask(arguments, [&](const auto& problem) { return reasons(problem, setting); });
  } catch (const InvalidArgument& error) {
    return {error.what()};
  }
}

std::size_t workspace_size(const AnyArguments& arguments, const Context& context,
                           std::string_view target) {
  const Setting setting = setting_for(device_of(arguments), context, target);
  return ask(arguments, [&](const auto& problem) { return bytes(problem, setting); });
}

}  // namespace tilewright
