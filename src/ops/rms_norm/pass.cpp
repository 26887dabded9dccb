#include "ops/rms_norm/pass.h"

#include "core/reject.h"
#include "dispatch/dispatch.h"
#include "ops/rms_norm/op.h"

namespace tilewright {
namespace {

const Operator<RmsNormProblem>& operator_for(const NormPass& pass, const Target& target) {
  const Setting setting{.device = target.sm == 0 ? Device::cpu() : Device::cuda(0),
                        .target = target};
  return Candidates(pass.problem(), setting).best();
}

}  // namespace

RowNorm validate_norm(const Call& call, const std::optional<TensorView>& weight, double eps,
                      double offset, const char* layout) {
  RowNorm norm{.eps = finite_float("norm_eps", eps),
               .weight_offset = finite_float("norm_offset", offset)};
  if (eps < 0) reject("norm_eps is ", eps, ", but must not be negative");
  if (!weight) {
    if (offset != 0)
      reject("norm_offset is ", offset, ", but must be 0 unless norm_weight is given");
    return {};
  }
  const Argument& x = call.first();
  x.require_type(kComputeTypes, ", as norm_weight is given");
  if (std::int64_t{x.size_from_end(2)} * x.size_from_end(1) > kMaxLength) {
    reject(x.name(), " has shape ", shape_of(x.view()), ", but must have at most ", kMaxLength,
           " rows, as norm_weight is given");
  }
  const Argument tensor = call.input("norm_weight", *weight);
  tensor.require_shape({x.size_from_end(0)}, layout);
  tensor.require_type(kComputeTypes);
  if (x.size_from_end(0) == 0) return {};
  norm.weight = tensor.matrix();
  return norm;
}

NormPass::NormPass(const RowNorm& norm, const Matrix& x, int batch, int rows, int columns,
                   std::uintptr_t base) {
  constexpr int kRowAlignment = 16;  // In bytes: what vector loads and TMA ask of a stride.
  const auto pitch = round_up<std::int64_t>(columns, kRowAlignment / size_of(x.dtype));
  problem_ = {.batch = batch,
              .rows = rows,
              .columns = columns,
              .x = x,
              .out = {.data = reinterpret_cast<void*>(base),
                      .batch = batch > 1 ? pitch * rows : 0,
                      .row = rows > 1 ? pitch : 0,
                      .column = columns > 1 ? 1 : 0,
                      .dtype = x.dtype},
              .weight = norm.weight,
              .eps = norm.eps,
              .weight_offset = norm.weight_offset};
  bytes_ = round_up<std::size_t>(pitch * rows * batch * size_of(x.dtype), kAlignment);
}

double NormPass::cost(const Target& target) const {
  return operator_for(*this, target).cost(problem_, target);
}

void NormPass::run(const Launch& launch) const {
  operator_for(*this, launch.target).run(problem_, launch);
}

}  // namespace tilewright
