#include "ops/gemm/op.h"

#include "dispatch/dispatch.h"
#include "dispatch/recent_choices.h"
#include "dispatch/tuned_choices.h"
#include "ops/gemm/input_pass.h"
#include "ops/gemm/rounding_pass.h"
#include "ops/rms_norm/pass.h"
#include "ops/rms_norm/with_pass.h"

namespace tilewright {
namespace {

struct NormThenProduct {
  NormThenProduct(const GemmProblem& problem, std::uintptr_t base)
      : pass(problem.norm, problem.a, problem.a.batch == 0 ? 1 : problem.batch, problem.rows,
             problem.k, base),
        rest(problem) {
    rest.a = pass.problem().out;
    rest.norm = {};
  }

  NormPass pass;
  GemmProblem rest;
};

/// Lists the operators that kAdd does, with passes for a rounding and for an unfused norm.
template <Backends<GemmProblem>::Add kAdd, WithNormPass<NormThenProduct>::Fuses kFuses = nullptr>
void add_with_passes(OperatorList<GemmProblem>& list) {
  add_with_rounding_pass(list, [](OperatorList<GemmProblem>& gemms) {
    WithNormPass<NormThenProduct>::add_to(gemms, kAdd, kFuses);
  });
}

#if TILEWRIGHT_WITH_CUDA
template <bool kWidensFloat8, Backends<GemmProblem>::Add... kAdds>
void add_with_input_pass(OperatorList<GemmProblem>& list) {
  (kAdds(list), ...);
  cuda::narrow_gemm::add_input_pass(list, kWidensFloat8);
}
#endif

}  // namespace

void gemm(const GemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void grouped_gemm(const GroupedGemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void gemm_quantize(const GemmQuantizeArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void list_cpu_gemms(OperatorList<GemmProblem>& list) { add_with_passes<cpu::add_operators>(list); }

#if TILEWRIGHT_WITH_CUDA
void list_portable_gemms(OperatorList<GemmProblem>& list) {
  add_with_passes<
      add_with_input_pass<false, cuda::add_portable_operators, cuda::add_portable_narrow_operators,
                          cuda::add_portable_skinny_operators>>(list);
}
#endif

#if TILEWRIGHT_WITH_HOPPER
void list_hopper_gemms(OperatorList<GemmProblem>& list) {
  add_with_passes<add_with_input_pass<true, cuda::add_hopper_operators>>(list);
  add_with_passes<add_with_input_pass<true, cuda::add_skinny_operators>,
                  cuda::skinny_gemm::fuses_norm>(list);
  add_with_rounding_pass(list, cuda::add_hopper_wide_operators, cuda::hopper_gemm::fuses_rounding);
}
#endif

#if TILEWRIGHT_WITH_BLACKWELL
void list_blackwell_gemms(OperatorList<GemmProblem>& list) {
  add_with_passes<cuda::add_blackwell_operators>(list);
}
#endif

GemmProblem with_a_row(GemmProblem problem) {
  problem.rows = max(problem.rows, 1);
  return problem;
}

void keep_alignments(GemmProblem& p) {
  recent::keep_alignment(p.a.data, p.b.data, p.out.data, p.bias.data, p.c.data, p.a_scale.data,
                         p.b_scale.data, p.offsets.data, p.row_weights, p.a_rows,
                         p.norm.weight.data, p.rounding.scale.data);
  if (p.packed()) {
    recent::keep_alignment(p.packing.scales, p.packing.zeros, p.packing.global_scale,
                           p.packing.order);
  }
}

const Operator<GemmProblem>*& recent_choice(const GemmProblem& problem, const Target& target) {
  recent::Question<GemmProblem> question{
      .problem = problem, .target = target, .shares_memory = problem.c.data == problem.out.data};
  keep_alignments(question.problem);
  return recent::look_up<16>(question);  // One layer of a model may pose ten different GEMMs.
}

// The epilogue is left out, so that a size's winner also serves it under a bias or an activation.
// But with few rows a norm decides the race, as only some operators fuse it, and with many rows in
// each group a rounding does.
TuningKey tuning_key(const GemmProblem& problem, Device device) {
  constexpr int kFewRows = 64;
  const bool rounds = problem.rounding.exists();
  const bool rounds_many = rounds && problem.rows > std::int64_t{kFewRows} * problem.batch;
  return {problem.rows,
          problem.columns,
          problem.k,
          problem.batch,
          int{problem.grouped},
          tune::form_of(problem.a),
          tune::form_of(problem.b),
          tune::form_of(rounds ? ProductThenRounding(problem).product.out : problem.out),
          int{problem.a_scale.varies_with_k() || problem.b_scale.varies_with_k()},
          tune::number_of(device),
          int{problem.norm.exists() && problem.rows <= kFewRows},
          static_cast<int>(features_of(problem)),
          static_cast<int>(problem.packing.format),
          problem.packing.group_shift,
          int{rounds_many}};
}

}  // namespace tilewright
