// An operator for each step of an expert layer, and the one workspace that they share.
#pragma once

#include <cstddef>
#include <cstdint>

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

  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }

  void run(const MoeProblem& problem, Launch launch) const;

 private:
  // Null for a step that has nothing to write.
  const Operator<GatherProblem>* gather_ = nullptr;
  const Operator<GemmProblem>*up_ = nullptr, *down_ = nullptr;
  const Operator<QuantizeProblem>* quantize_ = nullptr;
  const Operator<CombineProblem>* combine_ = nullptr;
  std::size_t workspace_size_ = 0;
};

}  // namespace tilewright
