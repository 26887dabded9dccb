// rms_norm through the public C++ API.
#include <gtest/gtest.h>

#include <array>

#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

TEST(RmsNorm, AddsToTheResidualAndNormalisesTheSum) {
  for (const char* backend : {"cpu", "reference"}) {
    std::array x{3.0F, 4.0F};
    std::array residual{-2.0F, 3.0F};
    std::array<float, 2> out{};
    const auto row = [](auto& values) {
      return TensorView::contiguous(values.data(), DType::kFloat32, {1, 2});
    };
    rms_norm({.x = row(x), .out = row(out), .residual = row(residual), .eps = 0},
             {.backend = backend});
    EXPECT_EQ(residual, (std::array{1.0F, 7.0F}));
    EXPECT_FLOAT_EQ(out[0], 0.2F);
    EXPECT_FLOAT_EQ(out[1], 1.4F);
  }
}

}  // namespace
}  // namespace tilewright
