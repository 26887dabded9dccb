// The rules for the arguments of route.
#include "ops/route/validate.h"

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/argument.h"
#include "core/reject.h"
#include "ops/route/op.h"

namespace tilewright {
namespace {

void set_groups(const RouteArguments& arguments, RouteProblem& problem) {
  if (arguments.groups.has_value() != arguments.top_groups.has_value()) {
    reject("only one of groups and top_groups is given, but each needs the other");
  }
  const std::int64_t groups = arguments.groups.value_or(1);
  const std::int64_t top_groups = arguments.top_groups.value_or(1);
  if (groups < 1 || problem.experts % groups != 0) {
    reject("groups is ", groups, ", but must divide the ", problem.experts, " experts");
  }
  if (top_groups < 1 || top_groups > groups) {
    reject("top_groups is ", top_groups, ", but must be from 1 to groups, which is ", groups);
  }
  problem.groups = static_cast<int>(groups);
  problem.top_groups = static_cast<int>(top_groups);
  problem.group_size = problem.experts / problem.groups;
}

}  // namespace

RouteProblem describe_routing(const Call& call, const Argument& logits,
                              const RouteArguments& arguments, const char* bias_name,
                              const char* scale_name) {
  logits.require_rank(2, "[T,E]");
  logits.require_type(kComputeTypes);
  if (logits.size(1) < 1 || logits.size(1) > kMaxRoutedExperts) {
    reject("logits has shape ", shape_of(logits.view()), ", but must have from 1 to ",
           kMaxRoutedExperts, " experts");
  }
  if (static_cast<std::size_t>(arguments.scoring) >= kScoringNames.size()) {
    reject("scoring is ", static_cast<int>(arguments.scoring),
           ", but must be one of the enumerators");
  }
  RouteProblem problem{.tokens = logits.size(0),
                       .experts = logits.size(1),
                       .scoring = arguments.scoring,
                       .renormalize = arguments.renormalize,
                       .scale = finite_float(scale_name, arguments.scale),
                       .logits = logits.matrix()};
  set_groups(arguments, problem);
  const int competing = problem.top_groups * problem.group_size;
  if (arguments.top_k < 1 || arguments.top_k > competing) {
    reject("top_k is ", arguments.top_k, ", but must be from 1 to the ", competing,
           " experts that compete");
  }
  problem.top_k = static_cast<int>(arguments.top_k);

  if (arguments.bias) {
    const Argument bias = call.input(bias_name, *arguments.bias);
    bias.require_shape({problem.experts}, "[E]");
    bias.require_type(kComputeTypes);
    problem.bias = bias.matrix();
  }
  return problem;
}

RouteProblem validate(const RouteArguments& arguments, Purpose purpose) {
  Call call("logits", arguments.logits, purpose);
  const Argument ids = call.output("ids", arguments.ids);
  const Argument weights = call.output("weights", arguments.weights);
  RouteProblem problem = describe_routing(call, call.first(), arguments, "bias", "scale");
  const auto choices = [&](const Argument& tensor, DType dtype) {
    tensor.require_shape({problem.tokens, problem.top_k}, "[T,top_k]");
    tensor.require_type(std::array{dtype});
    return tensor.matrix();
  };
  problem.ids = choices(ids, DType::kInt32);
  problem.weights = choices(weights, DType::kFloat32);
  return problem;
}

}  // namespace tilewright
