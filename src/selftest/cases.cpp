// The self-test's inputs, their answers in fp64, and how far from those a form may be.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/floats.h"
#include "selftest/form.h"
#include "tilewright/error.h"

namespace tilewright::stages {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A GEMM's inputs are exact, so only its fp32 sums round. The softmax rounds probabilities to
// 16 bits, which moves each by up to 2^-8 in bf16 and 2^-11 in fp16.
constexpr double kQkLimit = 1e-4;
constexpr double kPvLimit = 1e-2;
constexpr double softmax_limit(DType dtype) { return dtype == DType::kFloat16 ? 1e-3 : 5e-3; }

using Row = std::vector<double>;

Row qk_row(const Inputs& inputs, int row) {
  Row scores(kKeys);
  for (int key = 0; key < kKeys; ++key) {
    for (int d = 0; d < inputs.left.columns; ++d) {
      scores[key] += double{inputs.left(row, d)} * inputs.right(key, d);
    }
  }
  return scores;
}

Row softmax_row(const Inputs& inputs, int row) {
  Row weights(kSoftmaxKeys);
  for (int key = 0; key < kSoftmaxKeys; ++key) weights[key] = inputs.left(row, key);
  const double peak = std::ranges::max(weights);
  if (std::isinf(peak)) return Row(kSoftmaxKeys);
  for (double& weight : weights) weight = std::exp((weight - peak) * kScale);
  const double total = std::reduce(weights.begin(), weights.end());
  for (double& weight : weights) weight /= total;
  return weights;
}

Row pv_row(const Inputs& inputs, int row) {
  Row output(inputs.right.columns);
  for (int key = 0; key < kKeys; ++key) {
    for (int d = 0; d < inputs.right.columns; ++d) {
      output[d] += double{inputs.left(row, key)} * inputs.right(key, d);
    }
  }
  return output;
}

/// A row that should be all zeros has to be so exactly.
double relative_error(const Matrix& result, int row, const Row& expected) {
  double difference = 0;
  double size = 0;
  for (int column = 0; column < result.columns; ++column) {
    difference += std::pow(result(row, column) - expected[column], 2);
    size += std::pow(expected[column], 2);
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

Matrix rounded(Matrix matrix, DType dtype) {
  for (float& value : matrix.values) {
    value = dtype == DType::kFloat16 ? static_cast<float>(host::Float16(value))
                                     : static_cast<float>(host::BFloat16(value));
  }
  return matrix;
}

/// What is added to random logits, to lead an online softmax down each of its paths. Neighbouring
/// rows differ, as they share a warp or a vector.
struct LogitPattern {
  std::string_view name;
  float (*shift)(int row, int key);
};

constexpr LogitPattern kLogitPatterns[] = {
    {"random", [](int, int) { return 0.0F; }},
    {"rising", [](int row, int key) { return static_cast<float>(row % 16 * 2 * key) / kKeys; }},
    {"huge", [](int row, int) { return static_cast<float>((row % 3) - 1) * 0x1p17F; }},
    // The first rows see every key, and the last ones none.
    {"hidden", [](int row, int key) { return key < 4 * row ? kHidden : 0.0F; }},
};

// NOLINTNEXTLINE(bugprone-random-generator-seed): a failure must repeat.
class Checker {
 public:
  std::vector<SelfTestResult> results;

  void qk(const Stage& stage, DType dtype) {
    for (const int dim : dims_for(dtype, {64, 96, 128, 256, 576})) {
      const Inputs inputs{dtype, rounded(normal(kRows, dim), dtype),
                          rounded(normal(kKeys, dim), dtype)};
      run(stage, inputs, qk_row, {.stage = "QK", .inputs = head_dim(dim), .limit = kQkLimit});
    }
  }

  void softmax(const Stage& stage, DType dtype) {
    for (const auto& [name, shift] : kLogitPatterns) {
      Matrix scores = normal(kRows, kSoftmaxKeys);
      for (int row = 0; row < kRows; ++row) {
        for (int key = 0; key < kSoftmaxKeys; ++key) {
          scores(row, key) = (scores(row, key) + shift(row, key)) / kScale;
        }
      }
      run(stage, {dtype, std::move(scores), {}}, softmax_row,
          {.stage = "softmax",
           .inputs = std::string(name) + " logits",
           .limit = softmax_limit(dtype)});
    }
  }

  /// Uniform probabilities cannot be misplaced, so they show faults in V's path alone.
  void pv(const Stage& stage, DType dtype) {
    for (const bool uniform : {true, false}) {
      for (const int dim : dims_for(dtype, {64, 128, 256, 512})) {
        const Matrix p = uniform ? Matrix(kRows, kKeys, 1.0F / kKeys) : random_probabilities();
        run(stage, {dtype, rounded(p, dtype), rounded(normal(kKeys, dim), dtype)}, pv_row,
            {.stage = "PV",
             .inputs = (uniform ? "uniform P, " : "random P, ") + head_dim(dim),
             .limit = kPvLimit});
      }
    }
  }

 private:
  static std::vector<int> dims_for(DType dtype, const std::vector<int>& all) {
    return dtype == DType::kFloat16 ? std::vector{kHalfDim} : all;
  }

  static std::string head_dim(int dim) { return "head dim " + std::to_string(dim); }

  Matrix normal(int rows, int columns) {
    Matrix matrix(rows, columns);
    std::normal_distribution<float> distribution;
    for (float& value : matrix.values) value = distribution(random_);
    return matrix;
  }

  Matrix random_probabilities() {
    Matrix matrix = normal(kRows, kKeys);
    for (int row = 0; row < kRows; ++row) {
      float total = 0;
      for (int key = 0; key < kKeys; ++key) total += matrix(row, key) = std::exp(matrix(row, key));
      for (int key = 0; key < kKeys; ++key) matrix(row, key) /= total;
    }
    return matrix;
  }

  void run(const Stage& stage, const Inputs& inputs, Row (*answer)(const Inputs&, int),
           SelfTestResult outcome) {
    outcome.inputs = std::string(name_of(inputs.dtype)) + ", " + outcome.inputs;
    Matrix result(kRows, static_cast<int>(answer(inputs, 0).size()), kNan);
    try {
      stage(inputs, result);
    } catch (const DeviceError& error) {
      throw DeviceError(outcome.stage + " (" + outcome.inputs + "): " + error.what());
    }
    for (int row = 0; row < kRows; ++row) {
      const double error = relative_error(result, row, answer(inputs, row));
      if (std::isnan(error) || error > outcome.error) outcome.error = error;
    }
    results.push_back(std::move(outcome));
  }

  std::mt19937 random_;
};

}  // namespace

std::vector<SelfTestResult> check(const Form& form) {
  constexpr DType kTypes[] = {DType::kBFloat16, DType::kFloat16};
  Checker checker;
  for (const auto& [stage, cases] :
       {std::pair{&form.qk, &Checker::qk}, std::pair{&form.softmax, &Checker::softmax},
        std::pair{&form.pv, &Checker::pv}}) {
    if (!*stage) continue;
    for (const DType dtype : kTypes) (checker.*cases)(*stage, dtype);
  }
  return std::move(checker.results);
}

}  // namespace tilewright::stages
