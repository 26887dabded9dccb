#include "ops/gemm/op.h"

#include "dispatch/dispatch.h"
#include "core/check_indices.h"

namespace tilewright {

void gemm(const GemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void grouped_gemm(const GroupedGemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void check_index_values(const GemmProblem& problem, DeviceScope& scope) {
  if (!problem.grouped || !scope.checks_indices()) return;
  GemmProblem host = problem;
  host.offsets = scope.on_host(problem.offsets, problem.batch);
  check_indices(host);
}

GemmProblem with_a_row(GemmProblem problem) {
  problem.rows = max(problem.rows, 1);
  return problem;
}

}  // namespace tilewright
