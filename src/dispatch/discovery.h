// The questions of tilewright/operators.h about one problem, answered from the same candidates that
// a call chooses among. An operation of several steps overloads them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "dispatch/dispatch.h"
#include "tilewright/operators.h"

namespace tilewright {

/// `device` holds the tensors. If it is of the kind that is named, or none is, its own properties
/// and tuning apply. Throws InvalidArgument for an unknown name.
Setting setting_for(Device device, const Context& context, std::string_view target);

inline OperatorDescription describe(const OperatorInfo& info, std::size_t workspace_bytes) {
  return {.name = info.name,
          .backend = std::string(name_of(info.backend)),
          .tile_rows = info.tile_rows,
          .tile_columns = info.tile_columns,
          .tile_depth = info.tile_depth,
          .stages = info.stages,
          .cluster = info.cluster,
          .band = info.band,
          .splits = info.splits,
          .workspace_bytes = workspace_bytes,
          .never_run = info.never_run};
}

template <class Problem>
std::vector<OperatorDescription> list_operators(const Problem& problem, const Setting& setting) {
  const Candidates candidates(problem, setting);
  std::vector<OperatorDescription> found;
  for (const auto* candidate : candidates.ranked()) {
    found.push_back(describe(candidate->info(), candidates.workspace_size(*candidate)));
  }
  return found;
}

template <class Problem>
std::vector<std::string> list_refusals(const Problem& problem, const Setting& setting) {
  const std::vector<Refusal> refusals = Candidates(problem, setting).refusals();
  if (refusals.empty()) return {"this build of tilewright has no CUDA back end"};
  const auto is_asked = [&](const Refusal& each) {
    return is_allowed(*each.info, setting.backend);
  };
  if (std::ranges::none_of(refusals, is_asked))
    reject_all(refusals, setting.backend, setting.device);
  std::vector<std::string> lines = summarise(refusals);
  for (const Generation& generation : kGenerations) {
    if (!generation.is_built && generation.sm == setting.target.sm && setting.backend.empty()) {
      lines.push_back(std::string(name_of(generation.backend)) + ": " +
                      missing_code(generation.sm));
    }
  }
  return lines;
}

template <class Problem>
std::size_t workspace_bytes(const Problem& problem, const Setting& setting) {
  const Candidates candidates(problem, setting);
  return candidates.workspace_size(candidates.best());
}

}  // namespace tilewright
