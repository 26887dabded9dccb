// The host side of the decode kernel, which paged_attention and append_attention share.
#pragma once

#include <string_view>

#include "core/operator.h"
#include "cuda/runtime.h"
#include "ops/attention/hopper/decode/params.h"

namespace tilewright::cuda::decode {

inline constexpr int kChunk = 8;  ///< Elements in 16 bytes.

Rows rows_of(const Strided& tensor);
Words words_of(const Indices& indices);

/// Whether Rows can address all of a tensor with this type and these sizes.
bool fits_rows(const Strided& tensor, DType dtype, int pages, int heads, int rows, int dim);
bool fits_words(const Indices& indices, int rows, int columns = 0);

OperatorInfo description();

/// An empty view, or the reason why the kernel cannot run the problem.
std::string_view refusal(const AttentionProblem& problem, const Target& target);

/// Estimated microseconds. Each operator fits memory's rate against its own rivals.
double cost(const AttentionProblem& problem, const Target& target, double bytes_per_microsecond);

Params make_params(const AttentionProblem& problem, const Target& target);
LaunchShape shape_of(const Params& params);

/// The list must already have the planned kernels.
void add_operator(OperatorList<AttentionProblem>& list);

}  // namespace tilewright::cuda::decode
