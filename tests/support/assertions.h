// Assertions on values and on errors.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <optional>
#include <string_view>

#include "tensors.h"

namespace tilewright::testing {

/// Within `tolerance` x (1 + |expected|). NaN matches nothing, and an infinity only itself.
inline ::testing::AssertionResult near(const std::optional<TensorView>& view,
                                       const Values& expected, double tolerance = 1e-6) {
  if (!view) return ::testing::AssertionFailure() << "there is no tensor";
  const Values actual = values_of(*view);
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "sizes differ";
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double allowed = std::isfinite(expected[i]) ? tolerance * (1 + std::abs(expected[i])) : 0;
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= allowed) continue;
    return ::testing::AssertionFailure()
           << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

/// Whether the call throws InvalidArgument with `text` in its message.
template <class Arguments>
::testing::AssertionResult rejects(const Arguments& arguments, std::string_view text,
                                   const Context& context = {}) {
  try {
    call(arguments, context);
  } catch (const InvalidArgument& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos)
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "the message is: " << error.what();
  }
  return ::testing::AssertionFailure() << "the call was accepted";
}

}  // namespace tilewright::testing
