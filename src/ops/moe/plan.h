// An operator for each step of an expert layer, and the one workspace that they share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/operator.h"
#include "dispatch/dispatch.h"
#include "ops/moe/op.h"
#include "ops/moe/steps.h"

namespace tilewright {

class MoePlan {
 public:
  /// Operators may look at alignment, so they are chosen for buffers at this stand-in address.
  static constexpr std::uintptr_t kStandIn = MoeSteps::kAlignment;

  /// The back end that is named restricts the two GEMMs. Throws if a step has no operator.
  MoePlan(const MoeProblem& problem, const Setting& setting);

  /// For the steps that are not GEMMs. They follow only the reference, which is a specification
  /// only if every step is its own.
  static Setting for_other_steps(Setting setting);

  [[nodiscard]] bool has_gemms_of(std::string_view backend) const;
  [[nodiscard]] double cost(const MoeProblem& problem, const Target& target) const;
  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }

  void run(const MoeProblem& problem, Launch launch) const;

 private:
  [[nodiscard]] bool is_quicker_in_place(const MoeProblem& problem, const Target& target) const;

  MoeSteps::Tokens tokens_ = MoeSteps::Tokens::kCopied;
  // Null for a step that has nothing to write.
  const Operator<GatherProblem>* gather_ = nullptr;
  const Operator<GemmProblem>*up_ = nullptr, *down_ = nullptr;
  const Operator<CombineProblem>* combine_ = nullptr;
  std::size_t workspace_size_ = 0;
};

}  // namespace tilewright
