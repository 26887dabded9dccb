// AVX-512's loops for packed weights, on any processor. Their source is compiled once more, over a
// vector of 16 floats that is a plain array. That checks all that depends on the number of lanes,
// but not the instructions.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <span>
#include <type_traits>
#include <vector>

#include "cpu/instruction_set.h"
#include "cpu/simd/vector.h"
#include "ops/gemm/cpu/tile.h"
#include "ops/gemm/op.h"
#include "tensors.h"

// These hide the names of cpu/simd/vector.h.
namespace tilewright::cpu::wide {

constexpr int kLanes = 16;

struct Vector {
  std::array<float, kLanes> lanes;

  Vector() = default;
  Vector(float value) { lanes.fill(value); }  // NOLINT(google-explicit-constructor): a broadcast.
  [[gnu::noinline]] explicit Vector(std::invocable<int> auto of_lane) {
    for (int i = 0; i < kLanes; ++i) lanes[i] = of_lane(i);
  }
};

static Vector operator+(const Vector& a, const Vector& b) {
  return Vector([&](int i) { return a.lanes[i] + b.lanes[i]; });
}
static Vector operator-(const Vector& a, const Vector& b) {
  return Vector([&](int i) { return a.lanes[i] - b.lanes[i]; });
}
static Vector operator*(const Vector& a, const Vector& b) {
  return Vector([&](int i) { return a.lanes[i] * b.lanes[i]; });
}
static Vector operator>=(const Vector& a, const Vector& b) {
  return Vector([&](int i) { return a.lanes[i] >= b.lanes[i] ? 1.0F : 0.0F; });
}
static void operator+=(Vector& a, const Vector& b) { a = a + b; }

static Vector select(const Vector& condition, const Vector& yes, const Vector& no) {
  return Vector([&](int i) { return (condition.lanes[i] != 0 ? yes : no).lanes[i]; });
}
static Vector load(const float* from) {
  return Vector([&](int i) { return from[i]; });
}
static void store(const Vector& value, float* to) { std::memcpy(to, &value, sizeof(value)); }

namespace stdx {
static float reduce(const Vector& v) { return std::reduce(v.lanes.begin(), v.lanes.end()); }
}  // namespace stdx

}  // namespace tilewright::cpu::wide

// The loops go into that namespace, with none of their lines that need a register of this width.
#undef __AVX2__
#undef __AVX512BW__
#define asm(...)       // NOLINT
#define cpu cpu::wide  // NOLINT
#include "ops/gemm/cpu/simd_packed.h"
#undef cpu
#undef asm

namespace tilewright::testing {
namespace {

struct Scheme {
  WeightFormat format;
  int group;  ///< 0 for a whole row.
  bool has_zeros = false;
};

/// Small integers and powers of two, so that every sum is exact in any order.
GemmArguments exact_product(Tensors& t, const Scheme& scheme, int m, int n, int k) {
  std::mt19937 random(k);  // NOLINT(cert-msc51-cpp)
  const auto floats = [&](DType dtype, Shape shape, const Values& choices) {
    const TensorView view = t.poisoned(dtype, shape);
    for (int i = 0; i < count_of(view); ++i) set(view, i, choices[random() % choices.size()]);
    return view;
  };
  const auto bytes = [&](Shape shape, unsigned first, unsigned count) {
    const TensorView view = t.poisoned(kUInt8, shape);
    for (std::uint8_t& byte : std::span(static_cast<std::uint8_t*>(view.data), count_of(view)))
      byte = static_cast<std::uint8_t>(first + (random() % count));
    return view;
  };
  const int groups = scheme.group == 0 ? 1 : k / scheme.group;
  PackArguments stored{.format = scheme.format,
                       .codes = bytes({n, k / 2}, 0, 256),
                       .scales = scheme.format == WeightFormat::kMxfp4
                                     ? bytes({n, groups}, 126, 4)
                                     : floats(kFloat8E4M3, {n, groups}, {0.5, 1, 2, 4})};
  if (scheme.has_zeros) stored.zeros = bytes({n, groups}, 0, 16);
  const std::size_t size = packed_size(stored);
  void* memory = t.poisoned(kUInt8, {static_cast<std::int64_t>(size)}).data;
  return {.a = floats(kBFloat16, {m, k}, {-3, -2, -1, 1, 2, 3}),
          .out = t.poisoned(kFloat32, {m, n}),
          .packed_b = pack_weights(stored, {static_cast<std::byte*>(memory), size})};
}

Values with_sixteen_lanes(const GemmArguments& arguments) {
  cpu::GemmKernels kernels = cpu::instruction_sets().back().kernels_with<cpu::GemmLoops>();
  kernels.lanes = cpu::wide::kLanes;
  kernels.widen = cpu::wide::widen;
  kernels.stream_packed_dots = cpu::wide::stream_packed_dots;

  const GemmProblem problem = validate(arguments);
  constexpr cpu::Tiling kTiling{.rows = 24, .columns = 96, .k = 256};
  std::vector<float> scratch(cpu::scratch_floats(problem, kTiling), static_cast<float>(kNan));
  cpu::compute(problem, kernels, kTiling,
               {.batch = 0, .rows = {0, problem.rows}, .columns = {0, problem.columns}},
               scratch.data());
  return values_of(arguments.out);
}

TEST(SixteenLanes, MultiplyAsTheReferenceDoes) {
  using enum WeightFormat;
  std::vector<Scheme> schemes{{kMxfp4, 32}, {kNvfp4, 16}};
  for (const int group : {32, 64, 128, 0}) {
    for (const bool has_zeros : {false, true}) schemes.push_back({kInt4, group, has_zeros});
  }
  for (const Scheme& scheme : schemes) {
    // A last step of each length, alone and after more than one k-block.
    for (const int least : {2, 34, 66, 98, 1026, 1200, 1250}) {
      const int k = round_up(least, max(scheme.group, 2));
      for (const int m : {1, 2, 3, 4, 5}) {
        Tensors t;
        const GemmArguments arguments = exact_product(t, scheme, m, 35, k);
        const Values got = with_sixteen_lanes(arguments);
        gemm(arguments, {.backend = "reference"});
        ASSERT_EQ(got, values_of(arguments.out))
            << "format " << static_cast<int>(scheme.format) << ", group " << scheme.group
            << ", zeros " << scheme.has_zeros << ", M " << m << ", K " << k;
      }
    }
  }
}

}  // namespace
}  // namespace tilewright::testing
