// The kernels that a call chooses from. To run one of them, put its name in `Context::backend`.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "tilewright/attention.h"
#include "tilewright/context.h"
#include "tilewright/export.h"

namespace tilewright {

struct OperatorDescription {
  std::string name;      ///< The back end's name, a dot, and more.
  std::string backend;   ///< "hopper", "portable", "cpu" or "reference".
  int tile_rows = 0;     ///< In attention, queries.
  int tile_columns = 0;  ///< In attention, keys.
  std::size_t workspace_bytes = 0;
};

/// The operators that support these arguments, fastest first: the call itself would run the first.
/// `context.backend` narrows the list, and the reference is in it only when named there. No tensor
/// is read or written. Wrong arguments throw InvalidArgument, as they do in the call.
TILEWRIGHT_API std::vector<OperatorDescription> get_operators(const AttentionArguments& arguments,
                                                              const Context& context = {});
TILEWRIGHT_API std::vector<OperatorDescription> get_operators(
    const VarlenAttentionArguments& arguments, const Context& context = {});
TILEWRIGHT_API std::vector<OperatorDescription> get_operators(
    const PagedAttentionArguments& arguments, const Context& context = {});
TILEWRIGHT_API std::vector<OperatorDescription> get_operators(
    const WriteKvCacheArguments& arguments, const Context& context = {});
TILEWRIGHT_API std::vector<OperatorDescription> get_operators(
    const MergeAttentionArguments& arguments, const Context& context = {});

}  // namespace tilewright
