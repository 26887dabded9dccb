// route through the public C++ API, and the order of its keys.
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "ops/route/scores.h"
#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

TEST(Route, ATieGoesToTheLowerId) {
  for (const char* backend : {"cpu", "reference"}) {
    std::array logits{0.0F, 3.0F, 3.0F, 3.0F};
    std::array<std::int32_t, 2> ids{};
    std::array<float, 2> weights{};
    route({.logits = TensorView::contiguous(logits.data(), DType::kFloat32, {1, 4}),
           .top_k = 2,
           .ids = TensorView::contiguous(ids.data(), DType::kInt32, {1, 2}),
           .weights = TensorView::contiguous(weights.data(), DType::kFloat32, {1, 2}),
           .scale = 3},
          {.backend = backend});
    EXPECT_EQ(ids, (std::array{1, 2}));
    EXPECT_EQ(weights, (std::array{1.5F, 1.5F}));
  }
}

TEST(Route, KeysAreInTheOrderOfTheirFloats) {
  using Limits = std::numeric_limits<float>;
  using routing::key_of;
  const std::array rising{-Limits::infinity(), -2.0F, -Limits::denorm_min(), 0.0F, 1.0F,
                          Limits::infinity()};
  for (std::size_t i = 0; i < rising.size(); ++i) {
    EXPECT_GT(key_of(rising[i]), i == 0 ? routing::kOut : key_of(rising[i - 1]));
    EXPECT_EQ(routing::value_of(key_of(rising[i])), rising[i]);
  }
  EXPECT_EQ(key_of(-0.0F), key_of(0.0F));
  EXPECT_GT(key_of(-Limits::quiet_NaN()), key_of(Limits::infinity()));
}

}  // namespace
}  // namespace tilewright
