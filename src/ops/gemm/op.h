// Dense, batched and grouped GEMM: three calls, and one problem for the kernels.
#pragma once

#include <tuple>

#include "core/declaration.h"
#include "ops/gemm/activation.h"
#include "ops/gemm/problem.h"
#include "tilewright/gemm.h"
#include "tilewright/gemm_quantize.h"

namespace tilewright {

class DeviceScope;

/// Row-major, whatever the operands are: [M,N], after the batch of `batched` if that has one.
/// Packed weights are given by their codes, which are [N,...] where a plain b is [K,N].
inline OutputLayout gemm_output(const TensorView& a, const TensorView& b, const TensorView& batched,
                                bool packed, bool gated = false) {
  const DType dtype = widened(a.dtype);
  if (a.rank < 2 || b.rank < 2) return {dtype, a};
  const Extent m{&a, a.rank - 2};
  const Extent n{&b, b.rank - (packed ? 2 : 1), gated ? 2 : 1};
  return batched.rank == 3 ? OutputLayout(dtype, {{&batched, 0}, m, n})
                           : OutputLayout(dtype, {m, n});
}

template <>
struct Op<GemmArguments> {
  static constexpr const char* kName = "gemm";
  static constexpr auto kCall = gemm;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "a", a.a);
    visit(kInput, "b", std::tie(a.b, a.packed_b));
    visit(kInput, "bias", a.bias);
    visit(kInput, "c", a.c);
    visit(kInput, "alpha", a.alpha);
    visit(kInput, "beta", a.beta);
    visit(kInput, "activation", a.activation);
    visit(kInput, "a_scale", a.a_scale);
    visit(kInput, "b_scale", a.b_scale);
    visit(kInput, "gated", a.gated);
    visit(kInput, "norm_weight", a.norm_weight);
    visit(kInput, "norm_eps", a.norm_eps);
    visit(kInput, "norm_offset", a.norm_offset);
    visit(kInput, "out_dtype", OutputType{});
    visit(kOutput, "out", a.out, [&] {
      const TensorView& b = a.packed_b ? a.packed_b->codes : a.b;
      const bool b_leads = b.rank == 3 && (a.a.rank != 3 || a.a.shape[0] == 1);
      return gemm_output(a.a, b, b_leads ? b : a.a, a.packed_b.has_value(), a.gated);
    });
  }
};

template <>
struct Op<GroupedGemmArguments> {
  static constexpr const char* kName = "grouped_gemm";
  static constexpr auto kCall = grouped_gemm;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "a", a.a);
    visit(kInput, "b", std::tie(a.b, a.packed_b));
    visit(kInput, "offsets", a.offsets);
    visit(kInput, "bias", a.bias);
    visit(kInput, "a_scale", a.a_scale);
    visit(kInput, "b_scale", a.b_scale);
    visit(kInput, "out_dtype", OutputType{});
    visit(kOutput, "out", a.out, [&] {
      return gemm_output(a.a, a.packed_b ? a.packed_b->codes : a.b, a.a, a.packed_b.has_value());
    });
  }
};

template <>
struct Op<GemmQuantizeArguments> {
  static constexpr const char* kName = "gemm_quantize";
  static constexpr auto kCall = gemm_quantize;

  static void fields(auto& a, auto&& visit) {
    const auto layout = [&](DType dtype, int columns_each) {
      if (a.a.rank != 2 || a.b.rank != 2) return OutputLayout(dtype, a.a);
      return OutputLayout(dtype, {{&a.a, 0}, {&a.b, 1, a.gated ? 2 * columns_each : columns_each}});
    };
    visit(kInput, "a", a.a);
    visit(kInput, "b", a.b);
    visit(kInput, "bias", a.bias);
    visit(kInput, "activation", a.activation);
    visit(kInput, "a_scale", a.a_scale);
    visit(kInput, "b_scale", a.b_scale);
    visit(kInput, "gated", a.gated);
    visit(kOutput, "out", a.out, [&] { return layout(DType::kFloat8E4M3, 1); });
    visit(kOutput, "scale", a.scale, [&] { return layout(DType::kFloat32, kScaleBlock); });
  }
};

GemmProblem validate(const GemmQuantizeArguments& arguments, Purpose purpose = Purpose::kRun);
GemmProblem validate(const GemmArguments& arguments, Purpose purpose = Purpose::kRun);
GemmProblem validate(const GroupedGemmArguments& arguments, Purpose purpose = Purpose::kRun);

void check_index_values(const GemmProblem& problem, DeviceScope& scope);
GemmProblem with_a_row(GemmProblem problem);

/// Reduces each address in the problem as `recent::keep_alignment` does.
void keep_alignments(GemmProblem& problem);
const Operator<GemmProblem>*& recent_choice(const GemmProblem& problem, const Target& target);
TuningKey tuning_key(const GemmProblem& problem, Device device);

namespace reference {
void run(const GemmProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<GemmProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<GemmProblem>& list);
void add_portable_narrow_operators(OperatorList<GemmProblem>& list);
void add_portable_skinny_operators(OperatorList<GemmProblem>& list);
void add_hopper_operators(OperatorList<GemmProblem>& list);
void add_hopper_wide_operators(OperatorList<GemmProblem>& list);
void add_blackwell_operators(OperatorList<GemmProblem>& list);
void add_skinny_operators(OperatorList<GemmProblem>& list);
namespace hopper_gemm {
/// Whether a wide tile's epilogue can apply the problem's rounding.
bool fuses_rounding(const GemmProblem& problem);
}  // namespace hopper_gemm
namespace skinny_gemm {
/// Whether the skinny kernel's mainloop can apply the problem's norm.
bool fuses_norm(const GemmProblem& problem);
}  // namespace skinny_gemm
}  // namespace cuda

// Each back end's whole list. It adds passes for a norm and a rounding to the operators that need
// them.
void list_cpu_gemms(OperatorList<GemmProblem>& list);
void list_portable_gemms(OperatorList<GemmProblem>& list);
void list_hopper_gemms(OperatorList<GemmProblem>& list);
void list_blackwell_gemms(OperatorList<GemmProblem>& list);

template <>
inline constexpr Backends<GemmProblem> kBackends<GemmProblem>{
    reference::run, list_cpu_gemms, list_portable_gemms, list_hopper_gemms, list_blackwell_gemms};

inline bool has_empty_output(const GemmProblem& p) {
  return p.batch == 0 || p.rows == 0 || p.columns == 0;
}

}  // namespace tilewright
