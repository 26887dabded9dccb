// The overlap tests, against listing every byte.
#include "core/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>

#include "tensors.h"

namespace tilewright::testing {
namespace {

std::set<const char*> bytes_of(const TensorView& view) {
  std::set<const char*> bytes;
  for (int index = 0; index < count_of(view); ++index) {
    const char* element =
        static_cast<char*>(view.data) + (offset_of(view, index) * size_of(view.dtype));
    for (int byte = 0; byte < size_of(view.dtype); ++byte) bytes.insert(element + byte);
  }
  return bytes;
}

TEST(Overlap, AgreesWithEnumeration) {
  std::array<float, 512> memory{};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat.
  const auto draw = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const auto draw_view = [&] {
    TensorView view{.data = &memory[draw(240, 270)],
                    .dtype = draw(0, 1) == 0 ? kFloat32 : kFloat16,
                    .rank = draw(0, 4)};
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = draw(1, 4);
      view.strides[axis] = draw(-8, 16);
    }
    return view;
  };
  for (int trial = 0; trial < 3000; ++trial) {
    const TensorView a = draw_view();
    const TensorView b = draw_view();
    const std::set<const char*> bytes = bytes_of(a);
    const bool shared =
        std::ranges::any_of(bytes_of(b), [&](auto byte) { return bytes.contains(byte); });
    ASSERT_EQ(overlap(a, b), shared) << trial;
    ASSERT_EQ(overlaps_itself(a), std::ssize(bytes) < count_of(a) * size_of(a.dtype)) << trial;
  }
}

TEST(Overlap, FindsTheOneRowThatTwoSlicesShare) {
  std::array<char, 1024> start{};  // Only addresses are compared.
  const auto every = [&](std::int64_t step, int first) {
    return TensorView{
        .data = &start.at(first), .dtype = kInt8, .rank = 1, .shape = {10'000}, .strides = {step}};
  };
  // 10,009 i = 10,007 j + 1 at i = 5,004 and j = 5,005; with 3 in place of 1, i is 5,005.
  EXPECT_TRUE(overlap(every(10'009, 0), every(10'007, 1)));
  EXPECT_TRUE(overlap(every(10'007, 3), every(10'009, 0)));
  EXPECT_FALSE(overlap(every(2, 0), every(4, 1)));
}

TEST(Overlap, SeparatesTheHalvesOfALargePool) {
  std::array<char, 1024> start{};  // Only addresses are compared.
  const TensorView pool = TensorView::contiguous(start.data(), kBFloat16, {1 << 20, 16, 8, 256});
  EXPECT_FALSE(overlap(narrowed(pool, 3, 0, 128), narrowed(pool, 3, 128, 128)));
  EXPECT_TRUE(overlap(narrowed(pool, 3, 0, 129), narrowed(pool, 3, 128, 128)));
}

}  // namespace
}  // namespace tilewright::testing
