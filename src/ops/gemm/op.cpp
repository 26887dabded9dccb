#include "ops/gemm/op.h"

#include "dispatch/dispatch.h"
#include "dispatch/recent_choices.h"
#include "dispatch/tuned_choices.h"
#include "ops/gemm/input_pass.h"
#include "ops/gemm/norm.h"
#include "ops/gemm/with_norm_pass.h"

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

}  // namespace

void gemm(const GemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void grouped_gemm(const GroupedGemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void list_cpu_gemms(OperatorList<GemmProblem>& list) {
  WithNormPass<NormThenProduct>::add_to(list, cpu::add_operators);
}

#if TILEWRIGHT_WITH_CUDA
void list_portable_gemms(OperatorList<GemmProblem>& list) {
  WithNormPass<NormThenProduct>::add_to(list, [](OperatorList<GemmProblem>& gemms) {
    cuda::add_portable_operators(gemms);
    cuda::add_portable_narrow_operators(gemms);
    cuda::narrow_gemm::add_input_pass(gemms, /*widens_float8=*/false);
  });
}
#endif

#if TILEWRIGHT_WITH_HOPPER
void list_hopper_gemms(OperatorList<GemmProblem>& list) {
  WithNormPass<NormThenProduct>::add_to(list, [](OperatorList<GemmProblem>& gemms) {
    cuda::add_hopper_operators(gemms);
    cuda::narrow_gemm::add_input_pass(gemms, /*widens_float8=*/true);
  });
  WithNormPass<NormThenProduct>::add_to(
      list,
      [](OperatorList<GemmProblem>& gemms) {
        cuda::add_skinny_operators(gemms);
        cuda::narrow_gemm::add_input_pass(gemms, /*widens_float8=*/true);
      },
      cuda::skinny_gemm::fuses_norm);
}
#endif

#if TILEWRIGHT_WITH_BLACKWELL
void list_blackwell_gemms(OperatorList<GemmProblem>& list) {
  WithNormPass<NormThenProduct>::add_to(list, cuda::add_blackwell_operators);
}
#endif

GemmProblem with_a_row(GemmProblem problem) {
  problem.rows = max(problem.rows, 1);
  return problem;
}

void keep_alignments(GemmProblem& p) {
  recent::keep_alignment(p.a.data, p.b.data, p.out.data, p.bias.data, p.c.data, p.a_scale.data,
                         p.b_scale.data, p.offsets.data, p.row_weights, p.norm.weight.data);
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
// But with few rows a norm decides the race, as only some operators fuse it.
TuningKey tuning_key(const GemmProblem& problem, Device device) {
  constexpr int kFewRows = 64;
  return {problem.rows,
          problem.columns,
          problem.k,
          problem.batch,
          int{problem.grouped},
          tune::form_of(problem.a),
          tune::form_of(problem.b),
          tune::form_of(problem.out),
          int{problem.a_scale.varies_with_k() || problem.b_scale.varies_with_k()},
          tune::number_of(device),
          int{problem.norm.exists() && problem.rows <= kFewRows},
          static_cast<int>(features_of(problem)),
          static_cast<int>(problem.packing.format),
          problem.packing.group_shift};
}

}  // namespace tilewright
