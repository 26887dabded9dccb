#include "ops/moe/op.h"

#include <algorithm>

#include "dispatch/discovery.h"
#include "ops/moe/plan.h"

namespace tilewright {

std::vector<OperatorDescription> list_operators(const MoeProblem& problem, const Setting& setting) {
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

std::vector<std::string> list_refusals(const MoeProblem& problem, const Setting& setting) {
  const MoeSteps steps(problem, MoePlan::kStandIn);
  std::vector<std::string> lines = list_refusals(steps.up, setting);
  for (const std::string& line : list_refusals(steps.down, setting)) {
    if (std::ranges::count(lines, line) == 0) lines.push_back(line);
  }
  return lines;
}

std::size_t workspace_bytes(const MoeProblem& problem, const Setting& setting) {
  return MoePlan(problem, setting).workspace_size();
}

}  // namespace tilewright
