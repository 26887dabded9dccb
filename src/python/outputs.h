// The layouts of the tensors that a call makes. They have no address yet. For fake tensors, whose
// sizes are symbols, python/tilewright/_calls.py follows the same rules.
#pragma once

#include "tilewright/tensor.h"

namespace tilewright::python {

/// The same shape with no gaps, and with its dimensions in memory in the same order.
TensorView layout_like(const TensorView& model);

/// Like q, with rows as long as v's.
TensorView output_layout(const TensorView& q, const TensorView& v);

/// [B,H,Sq] for dense queries, and [H,Tq] for packed ones.
TensorView lse_layout(const TensorView& q);

}  // namespace tilewright::python
