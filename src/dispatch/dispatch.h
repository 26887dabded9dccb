// Chooses an operator for a problem and runs it. An operation's op.h declares, for its problem:
//
//   kBackends                   Where its operators come from.
//   has_empty_output(problem)   Whether there is nothing to write.
//
// and, where it needs them:
//
//   check_index_values(problem, scope)   Throws for a wrong value in an index tensor.
//   with_a_row(problem)   Stands in for a problem with no rows, so that an operator's answer holds
//                         for any other number of them.
//   features_of(problem)  What it needs of an operator: see Feature.
//   priced_as(problem)    What operators are ranked by under `batch_invariant`.
//   recent_choice(problem, target)   A cache of choices: see recent_choices.h.
//   tuning_key(problem, device)      Lets it be tuned: see tuned_choices.h.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/architectures.h"
#include "core/declaration.h"
#include "dispatch/device_scope.h"
#include "dispatch/reference.h"
#include "dispatch/tuned_choices.h"
#include "tilewright/context.h"

namespace tilewright {

std::string_view name_of(Backend backend);

/// Every operator in this build. A list is made on first use, and never changed.
template <class Problem>
const OperatorList<Problem>& operators_on(Device::Kind kind) {
  const auto make = [kind] {
    OperatorList<Problem> list;
    const auto add = [&](typename Backends<Problem>::Add backend) {
      if (backend != nullptr) backend(list);
    };
    // These are copies, so that nothing refers to a back end that the build leaves out.
    constexpr auto kCpu = kBackends<Problem>.cpu;
    constexpr auto kPortable = TILEWRIGHT_WITH_CUDA ? kBackends<Problem>.portable : nullptr;
    constexpr auto kHopper = TILEWRIGHT_WITH_HOPPER ? kBackends<Problem>.hopper : nullptr;
    constexpr auto kBlackwell = TILEWRIGHT_WITH_BLACKWELL ? kBackends<Problem>.blackwell : nullptr;
    if (kind == Device::Kind::kCpu) {
      add(kCpu);
      list.push_back(std::make_unique<reference::Reference<Problem>>());
    } else {
      for (const auto backend : {kBlackwell, kHopper, kPortable}) add(backend);
    }
    return list;
  };
  if (kind == Device::Kind::kCuda) {
    static const OperatorList<Problem> kCudaOperators = make();
    return kCudaOperators;
  }
  static const OperatorList<Problem> kCpuOperators = make();
  return kCpuOperators;
}

/// Whether an operator is among those that `Context::backend` asks for. The reference must be
/// named.
inline bool is_allowed(const OperatorInfo& info, std::string_view backend) {
  if (backend.empty()) return info.backend != Backend::kReference;
  return backend == name_of(info.backend) || backend == info.name;
}

/// Whether only a win in tuning lets the call take this operator, although it is allowed.
inline bool awaits_tuning(const OperatorInfo& info, std::string_view backend) {
  return info.never_run && backend.empty();
}

/// Why a back end has no use on an architecture, or an empty view.
inline std::string_view architecture_refusal(Backend backend, int sm) {
  for (const Generation& generation : kGenerations) {
    if (generation.backend == backend && generation.sm != sm) return generation.refusal;
  }
  return {};
}

/// An operator that was not chosen. `reason` is empty if it was never asked.
struct Refusal {
  const OperatorInfo* info;
  std::string_view reason;
};

/// A line for each reason, which a family of kernels often shares, with who gave it.
std::vector<std::string> summarise(const std::vector<Refusal>& refusals);

/// Throws InvalidArgument, saying why none of a device's operators can run the call.
[[noreturn]] void reject_all(const std::vector<Refusal>& refusals, std::string_view backend,
                             Device device);

/// What narrows and orders the choice of operator, besides the problem.
struct Setting {
  Device device;
  Target target;
  std::string_view backend;
  bool follows_tuning = true;  ///< Not for a target that has only been named, nor in a search.
  bool arch_specific = true;   ///< Whether kernels may use what only this architecture has.
};

inline Setting setting_for(Device device, const Context& context) {
  return {.device = device, .target = target_for(device, context), .backend = context.backend};
}

/// The operators that one call may use. It refers to its arguments, and owns nothing.
template <class Problem>
class Candidates {
 public:
  Candidates(const Problem& problem, const Setting& setting)
      : problem_(&problem), setting_(&setting), empty_(has_empty_output(problem)) {
    if constexpr (requires { priced_as(problem); }) {
      if (problem.batch_invariant) stand_in_ = priced_as(problem);
    }
  }

  /// The tuned one, or else the first of the cheapest. Throws if there is none.
  [[nodiscard]] const Operator<Problem>& best() const {
    if (const Operator<Problem>* winner = tuned()) return *winner;
    if constexpr (requires { recent_choice(*problem_, setting_->target); }) {
      if (setting_->backend.empty() && setting_->arch_specific) {
        const Operator<Problem>*& choice = recent_choice(*problem_, setting_->target);
        if (choice == nullptr) choice = &search();
        return *choice;
      }
    }
    return search();
  }

  /// All of them, in the order that `best` prefers, and then those that await tuning. Throws only
  /// if the back end is unknown.
  [[nodiscard]] std::vector<const Operator<Problem>*> ranked() const {
    const auto is_asked = [&](const auto& candidate) { return allowed(*candidate); };
    if (!setting_->backend.empty() && std::ranges::none_of(operators(), is_asked)) fail();
    const Operator<Problem>* winner = tuned();
    std::multimap<Rank, const Operator<Problem>*> by_rank;
    for (const auto& candidate : operators()) {
      if (!supports(*candidate)) continue;
      by_rank.emplace(candidate.get() == winner ? kFirst : rank(*candidate), candidate.get());
    }
    std::vector<const Operator<Problem>*> found;
    found.reserve(by_rank.size());
    for (const auto& [place, candidate] : by_rank) found.push_back(candidate);
    return found;
  }

  /// An entry for every operator of the device.
  [[nodiscard]] std::vector<Refusal> refusals() const {
    std::vector<Refusal> found;
    for (const auto& candidate : operators()) {
      std::string_view reason = allowed(*candidate) ? refusal(*candidate) : "";
      if (reason.empty() && awaits_tuning(candidate->info(), setting_->backend) &&
          candidate.get() != tuned()) {
        reason = "has never run on its hardware, so it must be named, or win in tuning";
      }
      found.push_back({&candidate->info(), reason});
    }
    return found;
  }

  [[nodiscard]] std::size_t workspace_size(const Operator<Problem>& candidate) const {
    return empty_ ? 0 : candidate.workspace_size(*problem_, setting_->target);
  }

 private:
  /// An operator that has never run comes after all that have, however cheap its estimate.
  using Rank = std::pair<bool, double>;
  static constexpr Rank kFirst{false, -1};

  [[nodiscard]] const Operator<Problem>* tuned() const {
    if (!setting_->backend.empty() || !setting_->follows_tuning || !setting_->arch_specific)
      return nullptr;
    return tune::tuned_choice(*problem_, setting_->device, setting_->target);
  }

  [[nodiscard]] const Operator<Problem>& search() const {
    const Operator<Problem>* best = nullptr;
    Rank least;
    for (const auto& candidate : operators()) {
      if (awaits_tuning(candidate->info(), setting_->backend) || !supports(*candidate)) continue;
      const Rank place = rank(*candidate);
      if (best == nullptr || place < least) {
        best = candidate.get();
        least = place;
      }
    }
    if (best == nullptr) fail();
    return *best;
  }

  [[nodiscard]] const OperatorList<Problem>& operators() const {
    return operators_on<Problem>(setting_->device.kind);
  }
  [[nodiscard]] bool allowed(const Operator<Problem>& candidate) const {
    return is_allowed(candidate.info(), setting_->backend);
  }
  [[nodiscard]] std::string_view refusal(const Operator<Problem>& candidate) const {
    if (const auto reason = candidate.missing_feature(*problem_); !reason.empty()) return reason;
    const int own_sm = setting_->arch_specific ? setting_->target.sm : 0;
    const std::string_view reason = architecture_refusal(candidate.info().backend, own_sm);
    if (!reason.empty()) return reason;
    if (!empty_) return candidate.refusal(*problem_, setting_->target);
    if constexpr (requires { with_a_row(*problem_); }) {
      const Problem filled = with_a_row(*problem_);
      if (!has_empty_output(filled)) return candidate.refusal(filled, setting_->target);
    }
    return {};
  }
  [[nodiscard]] bool supports(const Operator<Problem>& candidate) const {
    return allowed(candidate) && refusal(candidate).empty();
  }
  [[nodiscard]] Rank rank(const Operator<Problem>& candidate) const {
    return {candidate.info().never_run,
            empty_ ? 0 : candidate.cost(stand_in_ ? *stand_in_ : *problem_, setting_->target)};
  }

  [[noreturn]] void fail() const { reject_all(refusals(), setting_->backend, setting_->device); }

  const Problem* problem_;
  const Setting* setting_;
  std::optional<Problem> stand_in_;  ///< What operators price, if not the problem itself.
  bool empty_;                       ///< Then there is nothing to run.
};

template <class Problem>
void dispatch(const Problem& problem, Device device, const Context& context) {
  const Setting setting = setting_for(device, context);
  const Operator<Problem>& chosen = Candidates(problem, setting).best();
  DeviceScope scope(device, context);
  if constexpr (requires { check_index_values(problem, scope); })
    check_index_values(problem, scope);
  if (has_empty_output(problem)) return;
  void* workspace = scope.allocate(chosen.workspace_size(problem, setting.target));
  chosen.run(problem, {.target = setting.target, .stream = context.stream, .workspace = workspace});
}

}  // namespace tilewright
