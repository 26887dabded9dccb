// Enters a problem's operators in a race, from the same candidates that a call chooses among.
#include <algorithm>
#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include "core/reject.h"
#include "dispatch/dispatch.h"
#include "ops/attention/op.h"
#include "ops/gemm/op.h"
#include "tilewright/tuning.h"
#include "tune/race.h"
#include "tune/stopwatch.h"
#include "tune/tiling.h"

namespace tilewright {
namespace {

constexpr double kLongestFinal = 60'000;  // Milliseconds.

void check(const SearchOptions& options) {
  if (options.most_launches < 1) {
    reject("most_launches is ", options.most_launches, ", but must be at least 1");
  }
  const bool in_range =
      options.final_milliseconds > 0 && options.final_milliseconds <= kLongestFinal;
  if (!in_range) {
    reject("final_milliseconds is ", options.final_milliseconds,
           ", but must be above 0 and at most ", kLongestFinal);
  }
}

tune::Stopwatch stopwatch_for([[maybe_unused]] Device device, [[maybe_unused]] const Launch& launch,
                              bool flush_instruction_cache) {
#if TILEWRIGHT_WITH_CUDA
  if (device.kind == Device::Kind::kCuda) {
    if (launch.stream == nullptr) reject("stream is the default, but a search needs its own");
    return cuda::stopwatch(launch, flush_instruction_cache);
  }
#endif
  return tune::cpu_stopwatch(flush_instruction_cache);
}

template <class Problem>
SearchResult search_among(const std::vector<Problem>& copies, Device device,
                          const SearchOptions& options, const Context& context) {
  Setting setting = setting_for(device, context);
  setting.follows_tuning = false;  // The default is the cost model's choice.
  const Problem& problem = copies.front();
  const Candidates candidates(problem, setting);
  std::vector operators = candidates.ranked();
  if (operators.empty()) reject_all(candidates.refusals(), setting.backend, device);
  if (!options.is_right) {
    std::erase_if(operators, [](const auto* each) { return each->info().never_run; });
    if (operators.empty())
      reject("is_right is empty, but must check operators that have never run");
  }
  if (options.effort == Effort::kDefaultOnly) operators = {operators.front()};

  DeviceScope scope(device, context);
  std::size_t workspace_bytes = 0;
  for (const Problem& copy : copies) {
    if (has_empty_output(copy)) reject("the output is empty, but a search needs work to time");
    const auto refuses = [&](const auto* each) {
      return !each->refusal(copy, setting.target).empty();
    };
    if (tuning_key(copy, device) != tuning_key(problem, device) ||
        std::ranges::any_of(operators, refuses)) {
      reject("the copies differ in size, type, layout or alignment, but must be alike");
    }
    check_index_values(copy, scope);
    for (const auto* each : operators) {
      workspace_bytes = std::max(workspace_bytes, each->workspace_size(copy, setting.target));
    }
  }
  const Launch launch{.target = setting.target,
                      .stream = context.stream,
                      .workspace = scope.allocate(workspace_bytes)};

  // All take their turns from one counter, so a copy is as cold for one entrant as for another.
  std::size_t launches = 0;
  const auto next_copy = [&] { return launches++ % copies.size(); };
  std::vector<tune::Entrant> entrants;
  entrants.reserve(operators.size());
  for (const auto* each : operators) {
    entrants.push_back({.measurement = {.operator_name = each->info().name,
                                        .tiling = tune::tiling_of(each->info()),
                                        .estimate = each->cost(problem, setting.target)},
                        .launch = [&, each] { each->run(copies[next_copy()], launch); },
                        .never_run = each->info().never_run});
  }
  std::function<void()> peer;
  if (options.peer) peer = [&] { options.peer(static_cast<int>(next_copy())); };
  return tune::race(std::move(entrants), peer, options,
                    stopwatch_for(device, launch, options.flush_instruction_cache));
}

template <class Arguments>
SearchResult validate_and_search(const std::vector<Arguments>& copies, const SearchOptions& options,
                                 const Context& context) {
  check(options);
  if (copies.empty()) reject("copies is empty, but must hold the arguments at least once");
  const Device device = copies.front().out.device;
  std::vector<decltype(validate(copies.front()))> problems;
  problems.reserve(copies.size());
  for (const Arguments& copy : copies) {
    if (copy.out.device != device) {
      reject("a copy is on ", copy.out.device, ", but must be on ", device, ", as the first is");
    }
    problems.push_back(validate(copy));
  }
  return search_among(problems, device, options, context);
}

}  // namespace

SearchResult search(const std::vector<GemmArguments>& copies, const SearchOptions& options,
                    const Context& context) {
  return validate_and_search(copies, options, context);
}

SearchResult search(const std::vector<GroupedGemmArguments>& copies, const SearchOptions& options,
                    const Context& context) {
  return validate_and_search(copies, options, context);
}

SearchResult search(const std::vector<AttentionArguments>& copies, const SearchOptions& options,
                    const Context& context) {
  return validate_and_search(copies, options, context);
}

SearchResult search(const std::vector<PagedAttentionArguments>& copies,
                    const SearchOptions& options, const Context& context) {
  return validate_and_search(copies, options, context);
}

}  // namespace tilewright
