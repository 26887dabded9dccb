// The rules for the arguments of rms_norm.
#include <cstdint>

#include "core/argument.h"
#include "core/reject.h"
#include "ops/rms_norm/op.h"

namespace tilewright {

RmsNormProblem validate(const RmsNormArguments& arguments, Purpose purpose) {
  Call call("x", arguments.x, purpose);
  const Argument& x = call.first();
  if (x.rank() != 2 && x.rank() != 3) {
    reject("x has shape ", shape_of(x.view()), ", but must be [T,H] or [T,heads,D]");
  }
  if (std::int64_t{x.size_from_end(2)} * x.size_from_end(1) > kMaxLength) {
    reject("x has shape ", shape_of(x.view()), ", but must have at most ", kMaxLength, " rows");
  }
  x.require_type(kComputeTypes);
  const auto written = [&](const char* name, const TensorView& view) {
    const Argument tensor = call.output(name, view);
    tensor.require_shape_of(x);
    tensor.require_type(kComputeTypes);
    return tensor.matrix();
  };

  RmsNormProblem problem{.batch = x.size_from_end(2),
                         .rows = x.size_from_end(1),
                         .columns = x.size_from_end(0),
                         .x = x.matrix(),
                         .out = written("out", arguments.out),
                         .eps = finite_float("eps", arguments.eps),
                         .weight_offset = finite_float("weight_offset", arguments.weight_offset)};
  if (arguments.eps < 0) reject("eps is ", arguments.eps, ", but must not be negative");
  if (arguments.residual) problem.residual = written("residual", *arguments.residual);
  if (arguments.weight) {
    const Argument weight = call.input("weight", *arguments.weight);
    weight.require_shape({problem.columns}, x.rank() == 2 ? "[H]" : "[D]");
    weight.require_type(kComputeTypes);
    problem.weight = weight.matrix();
  } else if (arguments.weight_offset != 0) {
    reject("weight_offset is ", arguments.weight_offset, ", but must be 0 unless weight is given");
  } else {
    problem.weight_offset = 1;
  }
  return problem;
}

}  // namespace tilewright
