// Every CPU operator for GEMMs, against the reference, at sizes on both sides of each vector,
// panel, slice and tile boundary.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "assertions.h"

namespace tilewright::testing {
namespace {

/// Compares with the reference, and then requires the same bits from any number of threads.
template <class Arguments>
void compare(const Arguments& arguments, double tolerance) {
  call(arguments, {.backend = "reference"});
  const Values expected = values_of(arguments.out);
  Tensors t;
  // Workspace starts as NaN, and ends where a sanitizer can see.
  const auto allocate = [&](std::size_t bytes) {
    return t.poisoned(kInt8, {static_cast<std::int64_t>(bytes)}).data;
  };
  const std::vector<OperatorDescription> operators = get_operators(arguments);
  ASSERT_FALSE(operators.empty());
  for (const OperatorDescription& found : operators) {
    SCOPED_TRACE(found.name);
    const auto run = [&](int threads) {
      fill(arguments.out, kNan);
      call(arguments, {.allocate = allocate, .backend = found.name, .threads = threads});
    };
    run(1);
    EXPECT_TRUE(near(arguments.out, expected, tolerance));
    const Values alone = values_of(arguments.out);
    run(3);
    EXPECT_TRUE(near(arguments.out, alone, 0));
  }
}

class CpuGemm : public ::testing::Test {
 protected:
  TensorView matrix(DType dtype, int rows, int columns, bool by_columns) {
    return by_columns ? t.normal(dtype, {columns, rows}).transposed(0, 1)
                      : t.normal(dtype, {rows, columns});
  }

  Tensors t;
};

TEST_F(CpuGemm, SizesInEveryLayout) {
  using Sizes = std::array<int, 3>;
  for (const auto [m, n, k] :
       {Sizes{1, 1, 1}, Sizes{1, 51, 1040}, Sizes{4, 784, 32}, Sizes{8, 23, 129},
        Sizes{9, 49, 1025}, Sizes{385, 5, 17}, Sizes{25, 193, 7}}) {
    for (const DType dtype : {kFloat32, kBFloat16}) {
      for (const int layout : {0, 1, 2, 3}) {
        SCOPED_TRACE(::testing::Message() << m << ' ' << n << ' ' << k << ' ' << layout);
        compare(GemmArguments{.a = matrix(dtype, m, k, layout / 2 == 1),
                              .b = matrix(dtype, k, n, layout % 2 == 1),
                              .out = t.poisoned(kFloat32, {m, n})},
                1e-4);
      }
    }
  }
}

TEST_F(CpuGemm, ActivationsOverTheirWholeRange) {
  Values inputs{-1e30, -1e4, 1e4, 1e30};
  for (int i = -200; i <= 200; ++i) inputs.push_back(i / 16.0);
  using enum Activation;
  for (const Activation activation : {kRelu, kGelu, kGeluTanh, kSilu}) {
    compare(GemmArguments{.a = t.of(kFloat32, {1, 1}, {1}),
                          .b = t.of(kFloat32, {1, std::ssize(inputs)}, inputs),
                          .out = t.poisoned(kFloat32, {1, std::ssize(inputs)}),
                          .activation = activation},
            3e-7);
  }
}

TEST_F(CpuGemm, BlockScales) {
  for (const int rows : {2, 13}) {
    for (const bool by_columns : {false, true}) {
      compare(GemmArguments{.a = matrix(kFloat8E4M3, rows, 600, !by_columns),
                            .b = matrix(kFloat8E5M2, 600, 200, by_columns),
                            .out = t.poisoned(kFloat32, {rows, 200}),
                            .a_scale = t.normal(kFloat32, {rows, 5}),
                            .b_scale = t.normal(kFloat32, {5, 2})},
              1e-4);
    }
  }
}

TEST_F(CpuGemm, IntegerSumsPassTheRangeInWhichFloatsAreExact) {
  constexpr int kDepth = 5001;
  const TensorView a = t.poisoned(kInt8, {1, kDepth});
  std::fill_n(static_cast<std::int8_t*>(a.data), kDepth, -127);
  std::int32_t sum = 0;
  const GemmArguments arguments{
      .a = a, .b = a.transposed(0, 1), .out = TensorView::contiguous(&sum, kInt32, {1, 1})};
  for (const OperatorDescription& found : get_operators(arguments)) {
    sum = 0;
    gemm(arguments, {.backend = found.name});
    EXPECT_EQ(sum, 127 * 127 * kDepth) << found.name;
  }
}

TEST_F(CpuGemm, GroupsOfEverySize) {
  compare(GroupedGemmArguments{.a = t.normal(kFloat16, {140, 40}),
                               .b = t.normal(kFloat16, {6, 40, 100}),
                               .offsets = t.indices({0, 1, 9, 9, 18, 130}),
                               .out = t.poisoned(kFloat32, {100, 140}).transposed(0, 1),
                               .bias = t.normal(kFloat32, {6, 100})},
          1e-5);
}

TEST_F(CpuGemm, GatesAcrossTiles) {
  MoeArguments a{.x = t.normal(kFloat32, {12, 20}),
                 .w_gate_up = t.normal(kFloat32, {3, 802, 20}),
                 .w_down = t.normal(kFloat32, {3, 20, 401}),
                 .expert_ids = t.of(kInt64, {12, 2}, {0, 2, 0, -1, 3, 0}),
                 .expert_weights = t.normal(kFloat32, {12, 2}),
                 .out = t.poisoned(kFloat32, {12, 20}),
                 .gate_up_bias = t.normal(kFloat32, {3, 802})};
  compare(a, 1e-3);
  a.w_gate_up = t.normal(kFloat32, {3, 20, 802}).transposed(1, 2);
  a.options = {.interleaved = true, .limit = 2, .silu_alpha = 1.7, .up_offset = 1};
  compare(a, 1e-3);
}

}  // namespace
}  // namespace tilewright::testing
