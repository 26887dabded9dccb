// What every sort of an expert layer's choices reads and writes.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "ops/moe/portable/routing_weight.cuh"
#include "ops/moe/problem.h"

namespace tilewright::cuda {

struct Choices {
  explicit Choices(const GatherProblem& given)
      : problem(given),
        top_k(given.top_k),
        choices(given.tokens * given.top_k),
        is_dense(given.expert_ids.row == given.top_k &&
                 (given.expert_ids.column == 1 || given.top_k == 1)) {}

  /// A choice that does not exist, or names no expert, gets `experts` and so sorts last.
  [[nodiscard]] TW_DEVICE int expert_of(int choice) const {
    int expert[1];
    experts_of(choice, 0, expert);
    return expert[0];
  }

  /// The same for choices that lie `step` apart. Their loads are behind no branch, and so overlap.
  template <int Count>
  TW_DEVICE void experts_of(int first, int step, int (&experts)[Count]) const {
    const auto read = [&](auto id_of) {
      TW_UNROLL for (int i = 0; i < Count; ++i) {
        const int choice = first + (i * step);
        const auto id = id_of(min(choice, choices - 1));
        const bool is_valid = (choice < choices) & (id >= 0) & (id < problem.experts);
        experts[i] = is_valid ? static_cast<int>(id) : problem.experts;
      }
    };
    const Indices& ids = problem.expert_ids;
    if (Count <= 2 || !is_dense) {
      read([&](int i) { return ids.at(i / top_k, i % top_k); });
    } else if (ids.wide) {
      read([&](int i) { return static_cast<const std::int64_t*>(ids.data)[i]; });
    } else {
      read([&](int i) { return static_cast<const std::int32_t*>(ids.data)[i]; });
    }
  }

  /// Records the row of a choice that names an expert.
  TW_DEVICE void place(int choice, int row) const {
    problem.row_of_choice[choice] = row;
    if (problem.token_of_row != nullptr) problem.token_of_row[row] = choice / top_k;
    if (problem.row_weights == nullptr) return;
    problem.row_weights[row] = weight_of(problem.weights, choice / top_k, choice % top_k);
  }

  GatherProblem problem;
  Divisor top_k;
  int choices;
  bool is_dense;  ///< The ids are contiguous.
};

}  // namespace tilewright::cuda
