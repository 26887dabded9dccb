// The layouts of the tensors that a call makes. They have no address yet. For fake tensors, whose
// sizes are symbols, python/tilewright/_calls.py follows the same rules.
#pragma once

#include <optional>

#include "tilewright/gemm.h"
#include "tilewright/tensor.h"

namespace tilewright::python {

/// The same shape with no gaps, and with its dimensions in memory in the same order.
TensorView layout_like(const TensorView& model);

/// Like q, with rows as long as v's.
TensorView output_layout(const TensorView& q, const TensorView& v);

/// [B,H,Sq] for dense queries, and [H,Tq] for packed ones.
TensorView lse_layout(const TensorView& q);

/// A product's output is row-major, whatever its operands are. It is [M,N], after the batch of
/// `batched`, if that has one.
TensorView product_layout(const TensorView& a, const TensorView& b, const TensorView& batched,
                          std::optional<DType> dtype);

/// Row-major, with a value for each block.
TensorView scale_layout(const QuantizeArguments& arguments);

}  // namespace tilewright::python
