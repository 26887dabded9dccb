// Lets operators that know nothing of a norm take a problem that has one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "core/host_device.h"
#include "core/operator.h"
#include "ops/rms_norm/pass.h"

namespace tilewright {

/// `Steps` parts a problem, given a buffer's address, into a NormPass `pass` and the `rest`.
template <class Steps, class Problem = decltype(Steps::rest)>
class WithNormPass final : public Operator<Problem> {
 public:
  using Fuses = bool (*)(const Problem&);

  /// Lists the operators that `add` does, under the same names. Given a norm that they do not
  /// fuse, they first run the pass into their workspace.
  static void add_to(OperatorList<Problem>& list, Backends<Problem>::Add add,
                     Fuses fuses = nullptr) {
    OperatorList<Problem> plain;
    add(plain);
    for (auto& each : plain) list.push_back(std::make_unique<WithNormPass>(std::move(each), fuses));
  }

  WithNormPass(std::unique_ptr<const Operator<Problem>> plain, Fuses fuses)
      : Operator<Problem>(plain->info()), plain_(std::move(plain)), fuses_(fuses) {}

  [[nodiscard]] std::string_view refusal(const Problem& problem,
                                         const Target& target) const override {
    if (!needs_pass(problem)) return plain_->refusal(problem, target);
    return plain_->refusal(Steps(problem, kNoWorkspaceYet).rest, target);
  }

  [[nodiscard]] double cost(const Problem& problem, const Target& target) const override {
    if (!needs_pass(problem)) return plain_->cost(problem, target);
    const Steps steps(problem, kNoWorkspaceYet);
    return steps.pass.cost(target) + plain_->cost(steps.rest, target);
  }

  [[nodiscard]] std::size_t workspace_size(const Problem& problem,
                                           const Target& target) const override {
    if (!needs_pass(problem)) return plain_->workspace_size(problem, target);
    const Steps steps(problem, kNoWorkspaceYet);
    return NormPass::kAlignment + steps.pass.bytes() + plain_->workspace_size(steps.rest, target);
  }

  void run(const Problem& problem, const Launch& launch) const override {
    if (!needs_pass(problem)) {
      plain_->run(problem, launch);
      return;
    }
    const auto base =
        round_up(reinterpret_cast<std::uintptr_t>(launch.workspace), NormPass::kAlignment);
    const Steps steps(problem, base);
    Launch rest = launch;
    rest.workspace = reinterpret_cast<void*>(base + steps.pass.bytes());
    steps.pass.run(rest);
    plain_->run(steps.rest, rest);
  }

 private:
  /// Operators may look at a buffer's alignment.
  static constexpr std::uintptr_t kNoWorkspaceYet = NormPass::kAlignment;

  [[nodiscard]] bool needs_pass(const Problem& problem) const {
    return problem.norm.exists() && (fuses_ == nullptr || !fuses_(problem));
  }

  std::unique_ptr<const Operator<Problem>> plain_;
  Fuses fuses_;
};

}  // namespace tilewright
