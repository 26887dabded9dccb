// rope through the public C++ API.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

TEST(Rope, TurnsAQuarterAndLeavesTheOtherDims) {
  for (const char* backend : {"cpu", "reference"}) {
    std::array q{1.0F, 2.0F, 3.0F, 4.0F};
    std::array cos_sin{1.0F, 0.0F, 0.0F, 1.0F};
    std::int32_t position = 1;
    rope({.q = TensorView::contiguous(q.data(), DType::kFloat32, {1, 1, 4}),
          .positions = TensorView::contiguous(&position, DType::kInt32, {1}),
          .cos_sin = TensorView::contiguous(cos_sin.data(), DType::kFloat32, {2, 2}),
          .offset = 1},
         {.backend = backend});
    EXPECT_EQ(q, (std::array{1.0F, -3.0F, 2.0F, 4.0F}));
  }
}

}  // namespace
}  // namespace tilewright
