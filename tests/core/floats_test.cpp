// The narrow float types, on every code and every tie between neighbours.
#include "core/floats.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace tilewright::host {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

template <class T>
float decode(int code) {
  T value;
  value.bits = static_cast<decltype(value.bits)>(code);
  return static_cast<float>(value);
}

template <class T>
void check_format(int mantissa, int bias, int largest) {
  const int sign = 1 << ((8 * sizeof(T)) - 1);
  for (int code = 0; code <= largest; ++code) {
    const int exponent = code >> mantissa;
    const int digits = (code & ((1 << mantissa) - 1)) + (exponent > 0 ? 1 << mantissa : 0);
    const auto value =
        static_cast<float>(std::ldexp(digits, (exponent > 0 ? exponent : 1) - bias - mantissa));
    ASSERT_EQ(decode<T>(code), value);
    ASSERT_EQ(decode<T>(code | sign), -value);
    ASSERT_EQ(T(value).bits, code);
    ASSERT_EQ(T(-value).bits, code | sign);
    if (code == largest) break;
    const float tie = value + ((decode<T>(code + 1) - value) / 2);
    ASSERT_EQ(T(tie).bits, code + (code & 1));
    ASSERT_EQ(T(std::nextafter(tie, 0.0F)).bits, code);
    ASSERT_EQ(T(std::nextafter(tie, kInf)).bits, code + 1);
  }
  EXPECT_TRUE(std::isnan(static_cast<float>(T(std::numeric_limits<float>::quiet_NaN()))));
}

TEST(Floats, RoundToNearestEven) {
  check_format<Float16>(10, 15, 0x7BFF);
  check_format<BFloat16>(7, 127, 0x7F7F);
  check_format<Float8E4M3>(3, 7, 0x7E);
  check_format<Float8E5M2>(2, 15, 0x7B);
}

TEST(Floats, OnlyEightBitTypesSaturate) {
  EXPECT_EQ(static_cast<float>(Float16(65519.0F)), 65504);
  EXPECT_EQ(static_cast<float>(Float16(65520.0F)), kInf);
  EXPECT_EQ(static_cast<float>(BFloat16(std::numeric_limits<float>::lowest())), -kInf);
  EXPECT_EQ(static_cast<float>(Float8E4M3(480.0F)), 448);
  EXPECT_EQ(static_cast<float>(Float8E4M3(std::numeric_limits<float>::lowest())), -448);
  EXPECT_TRUE(std::isnan(static_cast<float>(Float8E4M3(-kInf))));
  EXPECT_TRUE(std::isnan(static_cast<float>(Float8E5M2(kInf))));
  EXPECT_EQ(static_cast<float>(Float8E5M2(1e9F)), 57344);
  EXPECT_EQ(decode<Float8E5M2>(0x7C), kInf);
}

}  // namespace
}  // namespace tilewright::host
