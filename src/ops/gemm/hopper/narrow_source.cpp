#include "ops/gemm/hopper/narrow_source.h"

#include <cstdint>

#include "cuda/tensor_map.h"

namespace tilewright::cuda::narrow_gemm {

std::string_view hopper_refusal(const GemmProblem& problem) {
  const DType dtype = problem.a.dtype;
  const Format format = format_of(problem);
  const Packing& packing = problem.packing;
  if (size_of(dtype) != 2) return "takes narrow weights under float16 or bfloat16";

  const bool has_block_scales = problem.b_scale.varies_with_k();
  const bool has_wide_scales = has_block_scales || format == Format::kMxfp4 ||
                               (is_int4(format) && packing.scale_dtype != DType::kFloat16);
  if (dtype == DType::kFloat16 && has_wide_scales) return "needs scales within float16's range";
  const bool rounds = has_block_scales || is_int4(format);
  if (rounds && problem.out.dtype != dtype && size_of(problem.out.dtype) > 1) {
    return "rounds these weights to a's type, and so needs an output of that type";
  }
  if (!problem.packed()) return scale_refusal(problem);

  const bool repeats = ((problem.k - 1) >> packing.group_shift > 0 && packing.scale_group == 0) ||
                       (problem.b.batch == 0) != (packing.scale_batch == 0);
  if (repeats || !has_aligned_tables(problem) || packing.scale_group < 0 ||
      packing.scale_batch < 0) {
    return "needs scales of a usual type, and their rows aligned to 16 bytes";
  }
  return {};
}

TableMaps describe_tables(const GemmProblem& problem, const Layout& layout, int matrices) {
  const Packing& packing = problem.packing;
  const int sides = problem.gate.layout == Gate::Layout::kHalves ? 2 : 1;
  const int columns = problem.columns / sides;
  const auto describe = [&](const void* table, int bytes) {
    return make_tensor_map(reinterpret_cast<std::uintptr_t>(table), columns,
                           {{{sides, std::int64_t{columns} * bytes * (sides - 1), sides},
                             {((problem.k - 1) >> packing.group_shift) + 1,
                              packing.scale_group * bytes, layout.groups},
                             {matrices, packing.scale_batch * bytes}}},
                           /*fetched_bytes=*/128, bytes,
                           {.bytes = layout.columns / sides * bytes, .swizzled = false});
  };
  TableMaps maps{};
  if (problem.packed()) maps.scales = describe(packing.scales, size_of(packing.scale_dtype));
  if (packing.zeros != nullptr) maps.zeros = describe(packing.zeros, 1);
  return maps;
}

}  // namespace tilewright::cuda::narrow_gemm
