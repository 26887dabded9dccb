// The rules for the arguments of rope.
#include <array>
#include <cstdint>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/rope/op.h"

namespace tilewright {
namespace {

constexpr std::array kTableTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                 DType::kFloat64};

}  // namespace

RopeProblem validate(const RopeArguments& arguments, Purpose purpose) {
  Call call("q", arguments.q, purpose);
  const Argument& q = call.first();
  q.require_rank(3, "[T,H,D]");
  q.require_type(kComputeTypes);
  q.require_writable();
  RopeProblem problem{.tokens = q.size(0),
                      .q_heads = q.size(1),
                      .interleaved = arguments.interleaved,
                      .q = q.strided(kPackedAxes)};
  const int dim = q.size(2);
  if (arguments.k) {
    const Argument k = call.output("k", *arguments.k);
    k.require_rank(3, "[T,Hkv,D]");
    k.require_shape({problem.tokens, k.size(1), dim}, "[T,Hkv,D]");
    k.require_type_of(q);
    problem.kv_heads = k.size(1);
    problem.k = k.strided(kPackedAxes);
  }
  if (std::int64_t{problem.tokens} * problem.heads() > kMaxLength) {
    reject("q and k have ", problem.tokens, " tokens of ", problem.heads(),
           " heads, but must have at most ", kMaxLength, " rows");
  }

  const Argument positions = call.input("positions", arguments.positions);
  positions.require_shape({problem.tokens}, "[T]");
  problem.positions = positions.indices();
  q.require_apart_from(positions);

  const Argument table = call.input("cos_sin", arguments.cos_sin);
  table.require_rank(2, "[P,R]");
  table.require_type(kTableTypes);
  q.require_apart_from(table);
  const int turned = table.size(1);
  if (turned % 2 != 0 || turned > dim) {
    reject("cos_sin has shape ", shape_of(table.view()),
           ", but R in [P,R] must be even, and at most q's ", dim, " dims");
  }
  if (arguments.offset < 0 || arguments.offset > dim - turned) {
    reject("offset is ", arguments.offset, ", but must be from 0 to ", dim - turned, ", as ",
           turned, " of q's ", dim, " dims turn");
  }
  problem.offset = static_cast<int>(arguments.offset);
  problem.pairs = turned / 2;
  problem.cos_sin = table.matrix();
  problem.table_rows = table.size(0);
  return problem;
}

void check_index_values(const RopeProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  const Indices positions = scope.on_host(problem.positions, problem.tokens);
  for (int token = 0; token < problem.tokens; ++token) {
    if (const std::int64_t position = positions.at(token); !problem.in_table(position)) {
      reject("positions[", token, "] is ", position, ", but must be one of cos_sin's ",
             problem.table_rows, " rows");
    }
  }
}

}  // namespace tilewright
