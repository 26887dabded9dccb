// The kernels that a call chooses from. To run one of them, put its name in `Context::backend`.
//
// These functions read and write no tensor, so a tensor's address may be null: it then counts as
// well aligned. A `target` is one of `target_names()`, and needs no such device. With none, it is
// the tensors' device. `context.backend` narrows the choice, and the reference is a candidate only
// when it is named there.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

// IWYU pragma: begin_exports
#include "tilewright/append_attention.h"
#include "tilewright/attention.h"
#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/gemm.h"
#include "tilewright/gemm_quantize.h"
#include "tilewright/rms_norm.h"
#include "tilewright/rope.h"
#include "tilewright/route.h"
#include "tilewright/routed_moe.h"
#include "tilewright/sparse.h"
// IWYU pragma: end_exports

namespace tilewright {

/// The list of operations.
using AnyArguments =
    std::variant<AttentionArguments, VarlenAttentionArguments, PagedAttentionArguments,
                 AppendAttentionArguments, WriteKvCacheArguments, MergeAttentionArguments,
                 GemmArguments, GroupedGemmArguments, MoeArguments, QuantizeArguments,
                 RmsNormArguments, RopeArguments, RouteArguments, RoutedMoeArguments,
                 SparseAttentionArguments, WriteSparseCacheArguments, IndexTopKArguments,
                 GemmQuantizeArguments>;

struct OperatorDescription {
  std::string name;      ///< The back end's name, a dot, and more.
  std::string backend;   ///< "blackwell", "hopper", "portable", "cpu" or "reference".
  int tile_rows = 0;     ///< In attention, queries.
  int tile_columns = 0;  ///< In attention, keys.
  int tile_depth = 0;    ///< In a GEMM: the K of one stage. On Hopper, fp8 has twice as much.
  int stages = 1;        ///< Buffers in the pipeline that loads tiles.
  int cluster = 1;       ///< CTAs that share their loads.
  int band = 1;          ///< In a GEMM: the rows of tiles in a raster group.
  int splits = 1;        ///< In a GEMM: the most CTAs that share a tile under split-K.
  std::size_t workspace_bytes = 0;
  /// It has been verified, but has never run on its hardware. A call takes it only if
  /// `Context::backend` names it or its back end, or if a loaded tuning entry does.
  bool never_run = false;
};

/// "cpu", and GPU architectures as nvcc numbers them, such as "80" and "90a".
TILEWRIGHT_API std::vector<std::string> target_names();

/// The operators that support these arguments, fastest first: the call itself would run the first.
/// Those that have never run come last, unless they have won in tuning.
/// For `moe` they are those that can run both GEMMs, in their order for the first.
/// Wrong arguments throw InvalidArgument, as they do in the call.
TILEWRIGHT_API std::vector<OperatorDescription> get_operators(const AnyArguments& arguments,
                                                              const Context& context = {},
                                                              std::string_view target = {});

/// Why operators were turned down: a line for each reason. For wrong arguments, it is their error.
TILEWRIGHT_API std::vector<std::string> explain(const AnyArguments& arguments,
                                                const Context& context = {},
                                                std::string_view target = {});

/// The bytes that the call would ask `Context::allocate` for. It throws where the call would.
TILEWRIGHT_API std::size_t workspace_size(const AnyArguments& arguments,
                                          const Context& context = {},
                                          std::string_view target = {});

}  // namespace tilewright
