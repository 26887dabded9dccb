// The definitions of an expert layer's gather and combine.
#include <cstdint>
#include <vector>

#include "core/matrix_elements.h"
#include "ops/moe/op.h"

namespace tilewright::reference {
namespace {

Matrix row_of(Matrix matrix, int row) {
  matrix.data =
      static_cast<char*>(matrix.data) + (matrix.offset(0, row, 0) * size_of(matrix.dtype));
  return matrix;
}

void copy_token(const GatherProblem& p, int token, int row) {
  if (p.scales.data != nullptr) {
    run(QuantizeProblem{.rows = 1,
                        .columns = p.hidden,
                        .block_columns = p.block,
                        .x = row_of(p.x, token),
                        .out = row_of(p.rows, row),
                        .scale = row_of(p.scales, row)});
    return;
  }
  for (int column = 0; column < p.hidden; ++column)
    store(p.rows, 0, row, column, load(p.x, 0, token, column));
}

}  // namespace

void run(const GatherProblem& problem) {
  std::vector<std::vector<int>> choices_of(problem.experts);
  for (int choice = 0; choice < problem.tokens * problem.top_k; ++choice) {
    const std::int64_t id = problem.expert_ids.at(choice / problem.top_k, choice % problem.top_k);
    if (id >= 0 && id < problem.experts) choices_of[id].push_back(choice);
    problem.row_of_choice[choice] = -1;
  }
  int row = 0;
  for (int expert = 0; expert < problem.experts; ++expert) {
    for (const int choice : choices_of[expert]) {
      copy_token(problem, choice / problem.top_k, row);
      if (problem.row_weights != nullptr) {
        problem.row_weights[row] = static_cast<float>(
            load(problem.weights, 0, choice / problem.top_k, choice % problem.top_k));
      }
      problem.row_of_choice[choice] = row++;
    }
    problem.offsets[expert] = row;
  }
}

void run(const CombineProblem& problem) {
  for (int token = 0; token < problem.tokens; ++token) {
    for (int column = 0; column < problem.hidden; ++column) {
      double sum = 0;
      for (int k = 0; k < problem.top_k; ++k) {
        const int row = problem.row_of_choice[(token * problem.top_k) + k];
        const double weight =
            problem.weights.data != nullptr ? load(problem.weights, 0, token, k) : 1;
        if (row >= 0) sum += weight * load(problem.rows, 0, row, column);
      }
      store(problem.out, 0, token, column, sum + load(problem.residual, 0, token, column));
    }
  }
}

}  // namespace tilewright::reference
