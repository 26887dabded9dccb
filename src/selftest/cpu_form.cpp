// The self-test's CPU form: each inner loop of src/cpu/simd alone, on wide and narrow panels.
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "core/host_device.h"
#include "cpu/instruction_set.h"
#include "ops/attention/cpu/loops.h"
#include "selftest/form.h"

namespace tilewright::stages {
namespace {

using Kernels = cpu::AttentionKernels;
using cpu::Panel;

/// The last rows go in a narrow panel, as a decode step's would.
constexpr int kNarrowRows = 2;

/// Calls visit(panel, its first row) until the rows are covered.
template <class Visit>
void for_each_panel(const Kernels& kernels, Visit visit) {
  for (int first = 0; first < kRows;) {
    const int wide_rows = min(cpu::kPanelVectors * kernels.lanes, kRows - kNarrowRows - first);
    Panel panel{.rows = wide_rows > 0 ? wide_rows : kNarrowRows, .narrow = wide_rows == 0};
    panel.width = round_up(panel.rows, kernels.lanes);
    visit(panel, first);
    first += panel.rows;
  }
}

/// A panel's rows of a matrix, with a lane for each row or, if `by_row`, one row after another.
class PanelCopy {
 public:
  PanelCopy(const Panel& panel, int first_row, int columns, bool by_row)
      : first_row_(first_row),
        rows_(panel.rows),
        by_row_(by_row),
        copy_(by_row ? panel.width : columns, by_row ? columns : panel.width) {}

  float* data() { return copy_.values.data(); }
  float& at(int row, int column) { return by_row_ ? copy_(row, column) : copy_(column, row); }

  void load(const Matrix& from) {
    for (int row = 0; row < rows_; ++row) {
      for (int i = 0; i < from.columns; ++i) at(row, i) = from(first_row_ + row, i);
    }
  }

  void store(Matrix& to) {
    for (int row = 0; row < rows_; ++row) {
      for (int i = 0; i < to.columns; ++i) to(first_row_ + row, i) = at(row, i);
    }
  }

 private:
  int first_row_, rows_;
  bool by_row_;
  Matrix copy_;
};

/// Takes K or V to 16 bits and back, by the conversions that the back end uses.
Matrix converted(const Kernels& kernels, const Matrix& matrix, DType dtype) {
  std::vector<std::uint16_t> bits(matrix.values.size());
  const cpu::Row row{
      .data = bits.data(), .dtype = dtype, .stride = 1, .count = static_cast<int>(bits.size())};
  Matrix result(matrix.rows, matrix.columns);
  kernels.write(matrix.values.data(), row);
  kernels.read(row, result.values.data());
  return result;
}

cpu::KvBlock kv_block_of(const Matrix& matrix) {
  return {.data = matrix.values.data(),
          .stride = matrix.columns,
          .keys = matrix.rows,
          .dim = matrix.columns};
}

void qk(const Kernels& kernels, const Inputs& inputs, Matrix& result) {
  const Matrix keys = converted(kernels, inputs.right, inputs.dtype);
  for_each_panel(kernels, [&](Panel& panel, int first) {
    PanelCopy queries(panel, first, keys.columns, panel.narrow);
    PanelCopy scores(panel, first, kKeys, /*by_row=*/false);
    queries.load(inputs.left);
    panel.queries = queries.data();
    kernels.score(panel, kv_block_of(keys), scores.data());
    scores.store(result);
  });
}

void softmax(const Kernels& kernels, const Inputs& inputs, Matrix& result) {
  for_each_panel(kernels, [&](Panel& panel, int first) {
    PanelCopy weights(panel, first, kSoftmaxKeys, /*by_row=*/false);
    weights.load(inputs.left);
    const auto multiply = [&](int row, int keys, float factor) {
      for (int key = 0; key < keys; ++key) weights.at(row, key) *= factor;
    };
    panel.maximum.fill(-std::numeric_limits<float>::infinity());
    for (int key = 0; key < kSoftmaxKeys; key += kKeys) {
      kernels.softmax(panel, {.scale = kScale}, kKeys, &weights.at(0, key));
      for (int row = 0; row < panel.rows; ++row) multiply(row, key, panel.rescale[row]);
    }
    for (int row = 0; row < panel.rows; ++row) {
      if (panel.total[row] != 0) multiply(row, kSoftmaxKeys, 1 / panel.total[row]);
    }
    weights.store(result);
  });
}

void pv(const Kernels& kernels, const Inputs& inputs, Matrix& result) {
  const Matrix values = converted(kernels, inputs.right, inputs.dtype);
  for_each_panel(kernels, [&](Panel& panel, int first) {
    PanelCopy weights(panel, first, kKeys, /*by_row=*/false);
    PanelCopy sums(panel, first, values.columns, panel.narrow);
    weights.load(inputs.left);
    panel.sums = sums.data();
    panel.rescale.fill(1);
    kernels.accumulate(panel, kv_block_of(values), weights.data());
    sums.store(result);
  });
}

}  // namespace

std::vector<Form> cpu_forms() {
  std::vector<Form> forms;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (!set.available) continue;
    const auto with_kernels = [kernels =
                                   set.kernels_with<cpu::AttentionLoops>()](auto* stage) -> Stage {
      return [=](const Inputs& inputs, Matrix& result) { stage(kernels, inputs, result); };
    };
    Form& form = forms.emplace_back();
    form.name = "cpu." + std::string(set.name);
    form.qk = with_kernels(qk);
    form.softmax = with_kernels(softmax);
    form.pv = with_kernels(pv);
  }
  return forms;
}

}  // namespace tilewright::stages
