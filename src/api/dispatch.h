// Chooses an operator for a problem and runs it. Every operation goes through here.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "api/device_scope.h"
#include "api/operator_lists.h"
#include "api/problem_traits.h"
#include "api/recent_choices.h"
#include "core/operator.h"
#include "tilewright/context.h"
#include "tilewright/operators.h"

namespace tilewright {

std::string_view name_of(Backend backend);

/// Whether `Context::backend` lets an operator run. The reference runs only when it is named.
inline bool is_allowed(const OperatorInfo& info, std::string_view backend) {
  if (backend.empty()) return info.backend != Backend::kReference;
  return backend == name_of(info.backend) || backend == info.name;
}

/// An operator that was not chosen. `reason` is empty if it was never asked.
struct Refusal {
  const OperatorInfo* info;
  std::string_view reason;
};

/// Throws InvalidArgument, saying why none of a device's operators can run the call.
[[noreturn]] void reject_all(const std::vector<Refusal>& refusals, std::string_view backend,
                             Device device);

/// The operators that one call may use.
template <class Problem>
class Candidates {
 public:
  Candidates(const Problem& problem, Device device, const Context& context)
      : problem_(&problem),
        empty_(has_empty_output(problem)),
        device_(device),
        context_(&context),
        target_(target_for(device, context)) {
    if constexpr (std::is_same_v<Problem, AttentionProblem>) {
      if (problem.batch_invariant) stand_in_ = priced_as(problem);
    }
  }

  [[nodiscard]] const Target& target() const { return target_; }

  /// The first of the cheapest. Throws if there is none.
  [[nodiscard]] const Operator<Problem>& best() const {
    if constexpr (std::is_same_v<Problem, AttentionProblem>) {
      if (context_->backend.empty()) {
        const Operator<Problem>*& choice = recent_choice(*problem_, target_);
        if (choice == nullptr) choice = &search();
        return *choice;
      }
    }
    return search();
  }

  /// All of them, in the order that `best` prefers. Throws only if the back end is unknown.
  [[nodiscard]] std::vector<OperatorDescription> ranked() const {
    if (std::ranges::none_of(operators(),
                             [&](const auto& candidate) { return allowed(*candidate); }))
      fail();
    std::multimap<double, const Operator<Problem>*> found;
    for (const auto& candidate : operators()) {
      if (supports(*candidate)) found.emplace(cost(*candidate), candidate.get());
    }

    std::vector<OperatorDescription> descriptions;
    descriptions.reserve(found.size());
    for (const auto& [price, candidate] : found) {
      const OperatorInfo& info = candidate->info();
      descriptions.push_back({
          .name = info.name,
          .backend = std::string(name_of(info.backend)),
          .tile_rows = info.tile_rows,
          .tile_columns = info.tile_columns,
          .workspace_bytes = empty_ ? 0 : candidate->workspace_size(*problem_, target_),
      });
    }
    return descriptions;
  }

 private:
  [[nodiscard]] const Operator<Problem>& search() const {
    const Operator<Problem>* best = nullptr;
    double least = 0;
    for (const auto& candidate : operators()) {
      if (!supports(*candidate)) continue;
      const double price = cost(*candidate);
      if (best == nullptr || price < least) {
        best = candidate.get();
        least = price;
      }
    }
    if (best == nullptr) fail();
    return *best;
  }

  [[nodiscard]] const OperatorList<Problem>& operators() const {
    return operators_on<Problem>(device_.kind);
  }
  [[nodiscard]] bool allowed(const Operator<Problem>& candidate) const {
    return is_allowed(candidate.info(), context_->backend);
  }
  [[nodiscard]] bool supports(const Operator<Problem>& candidate) const {
    return allowed(candidate) && (empty_ || candidate.refusal(*problem_, target_).empty());
  }
  [[nodiscard]] double cost(const Operator<Problem>& candidate) const {
    return empty_ ? 0 : candidate.cost(stand_in_ ? *stand_in_ : *problem_, target_);
  }

  [[noreturn]] void fail() const {
    std::vector<Refusal> refusals;
    for (const auto& candidate : operators()) {
      refusals.push_back(
          {&candidate->info(), allowed(*candidate) ? candidate->refusal(*problem_, target_) : ""});
    }
    reject_all(refusals, context_->backend, device_);
  }

  const Problem* problem_;
  std::optional<Problem> stand_in_;  ///< What operators price, if not the problem itself.
  bool empty_;                       ///< Then there is nothing to run, or to refuse.
  Device device_;
  const Context* context_;
  Target target_;
};

template <class Problem>
void dispatch(const Problem& problem, Device device, const Context& context) {
  const Candidates<Problem> candidates(problem, device, context);
  const Operator<Problem>& chosen = candidates.best();
  DeviceScope scope(device, context);
  check_index_values(problem, scope);
  if (has_empty_output(problem)) return;
  const Target& target = candidates.target();
  void* workspace = scope.allocate(chosen.workspace_size(problem, target));
  chosen.run(problem, {.target = target, .stream = context.stream, .workspace = workspace});
}

}  // namespace tilewright
