// The kernels of the self-test's GPU forms, and what each needs of a launch. launch.cpp launches
// them all. selftest/shapes.h gives each stage's shapes.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include "core/operator.h"
#include "selftest/shapes.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda::selftest {

using stages::kHalfDim;
using stages::kKeys;
using stages::kRows;

/// A stage's matrices in device memory. Scores and results are fp32, and the rest is `dtype`.
struct Operands {
  CUtensorMap left_map, right_map;
  const void* left;
  const void* right;
  float* result;
  int dim;
  DType dtype;
  bool starts_hidden;  ///< A softmax starts from a KV block that hides all keys, before the real
                       ///< ones.
};

struct Kernel {
  void (*function)(Operands) = nullptr;  ///< Null if none is built for the head dim.
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int left_box_rows = 0, right_box_rows = 0;  ///< 0 for a matrix that does not go by TMA.
};

Kernel any_softmax(DType dtype, int dim);
Kernel hopper_qk(DType dtype, int dim);
Kernel hopper_pv(DType dtype, int dim);
Kernel portable_qk(DType dtype, int dim);
Kernel portable_pv(DType dtype, int dim);
Kernel blackwell_qk(DType dtype, int dim);
Kernel blackwell_softmax(DType dtype, int dim);
Kernel blackwell_pv(DType dtype, int dim);

/// Launches a stage on row-major matrices in device memory. A softmax has an empty `right`.
void launch_stage(const Kernel& kernel, const TensorView& left, const TensorView& right,
                  const TensorView& result, bool starts_hidden, const Launch& launch);

}  // namespace tilewright::cuda::selftest
