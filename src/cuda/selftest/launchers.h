// The kernels of the self-test's GPU forms. selftest/shapes.h gives each stage's shapes.
#pragma once

#include "core/operator.h"
#include "selftest/shapes.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda::selftest {

using stages::kHalfDim;
using stages::kKeys;
using stages::kRows;

/// A stage's matrices in device memory. Scores and results are fp32, and the rest is `dtype`.
struct Operands {
  DType dtype;
  int dim;
  const void* left;
  const void* right;
  float* result;
};

void hopper_qk(const Operands& operands, const Launch& launch);
void hopper_softmax(const Operands& operands, const Launch& launch);
void hopper_pv(const Operands& operands, const Launch& launch);

void portable_qk(const Operands& operands, const Launch& launch);
void portable_softmax(const Operands& operands, const Launch& launch);
void portable_pv(const Operands& operands, const Launch& launch);

void blackwell_pv(const Operands& operands, const Launch& launch);

}  // namespace tilewright::cuda::selftest
