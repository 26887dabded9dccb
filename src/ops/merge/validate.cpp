// The rules for the arguments of merge_attention.
#include <array>

#include "core/argument.h"
#include "core/reject.h"
#include "ops/merge/op.h"

namespace tilewright {

MergeProblem validate(const MergeAttentionArguments& arguments, Purpose purpose) {
  Call call("out_a", arguments.out_a, purpose);
  const Argument& out_a = call.first();
  const Argument out = call.output("out", arguments.out);
  const Argument lse = call.output("lse", arguments.lse);
  const Argument lse_a = call.input("lse_a", arguments.lse_a);
  const Argument out_b = call.input("out_b", arguments.out_b);
  const Argument lse_b = call.input("lse_b", arguments.lse_b);

  const bool dense = out_a.rank() == 4;
  if (!dense && out_a.rank() != 3) {
    reject("out_a has shape ", shape_of(out_a.view()), ", but must be [B,H,Sq,Dv] or [Tq,H,Dv]");
  }
  const Axes axes = dense ? kDenseAxes : kPackedAxes;
  const Axes lse_axes = dense ? kDenseLseAxes : kPackedLseAxes;
  MergeProblem problem;
  problem.batch = dense ? out_a.size(0) : 1;
  problem.heads = out_a.size(axes.head);
  problem.rows = out_a.size(axes.row);
  problem.dim = out_a.head_dim(kMaxLength);

  out_a.require_type(kComputeTypes);
  const auto values = [&](const Argument& tensor) {
    tensor.require_shape_of(out_a);
    tensor.require_type_of(out_a);
    return tensor.strided(axes);
  };
  const auto sums = [&](const Argument& tensor) {
    if (dense) {
      tensor.require_shape({problem.batch, problem.heads, problem.rows}, "[B,H,Sq]");
    } else {
      tensor.require_shape({problem.heads, problem.rows}, "[H,Tq]");
    }
    tensor.require_type(std::array{DType::kFloat32});
    return tensor.strided(lse_axes);
  };
  problem.out_a = out_a.strided(axes);
  problem.lse_a = sums(lse_a);
  problem.out_b = values(out_b);
  problem.lse_b = sums(lse_b);
  problem.out = values(out);
  problem.lse = sums(lse);
  return problem;
}

}  // namespace tilewright
