// An operation's fp64 definition, as an operator.
#pragma once

#include <limits>
#include <string_view>

#include "core/declaration.h"

namespace tilewright::reference {

template <class Problem>
struct Reference final : Operator<Problem> {
  static constexpr auto kDefinition = kBackends<Problem>.reference;

  Reference()
      : Operator<Problem>({.name = "reference.fp64",
                           .backend = Backend::kReference,
                           .tile_rows = 1,
                           .tile_columns = 1,
                           .features = kAllFeatures}) {}

  [[nodiscard]] std::string_view refusal(const Problem&, const Target&) const override {
    return {};
  }
  [[nodiscard]] double cost(const Problem&, const Target&) const override {
    return std::numeric_limits<double>::max();
  }
  void run(const Problem& problem, const Launch&) const override { kDefinition(problem); }
};

}  // namespace tilewright::reference
