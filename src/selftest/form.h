// A form of the self-test is one back end's way to run each stage of attention alone.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "selftest/shapes.h"
#include "tilewright/selftest.h"
#include "tilewright/tensor.h"

namespace tilewright::stages {

/// Row-major, with no gaps.
struct Matrix {
  Matrix() = default;
  Matrix(int row_count, int column_count, float fill = 0)
      : rows(row_count),
        columns(column_count),
        values(static_cast<std::size_t>(rows) * columns, fill) {}

  float& operator()(int row, int column) { return values[(row * columns) + column]; }
  float operator()(int row, int column) const { return values[(row * columns) + column]; }

  int rows = 0, columns = 0;
  std::vector<float> values;
};

struct Inputs {
  DType dtype;  ///< Of the GEMMs' operands, which hold only values that it can.
  Matrix left, right;
};

/// `result` has its shape already, and is full of NaN.
using Stage = std::function<void(const Inputs& inputs, Matrix& result)>;

struct Form {
  std::string name;
  Stage qk, softmax, pv;  ///< Empty if the form lacks the stage.
};

/// One for each instruction set that this processor has.
std::vector<Form> cpu_forms();

/// Defined only in a build with CUDA.
std::vector<Form> gpu_forms(int device);

/// Runs every case of each stage that the form has.
std::vector<SelfTestResult> check(const Form& form);

}  // namespace tilewright::stages
