// Every instruction set that this processor has, against the reference, at sizes on both sides of
// each vector, panel, KV block and tile boundary.
#include <gtest/gtest.h>

#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "assertions.h"

namespace tilewright::testing {
namespace {

/// One unit in the last place of a narrow type, as both sides round; a few in fp32.
double tolerance_of(DType dtype) {
  switch (dtype) {
    case kFloat8E4M3:
      return 0x1p-3;
    case kBFloat16:
      return 0x1p-7;
    case kFloat16:
      return 0x1p-10;
    default:
      return 3e-6;
  }
}

class Cpu : public ::testing::TestWithParam<std::string> {
 protected:
  template <class Arguments>
  void compare(const Arguments& arguments) {
    const TensorView lse = std::optional(arguments.lse).value_or(TensorView{});
    call(arguments, {.backend = "reference"});
    const Values expected = values_of(arguments.out);
    const Values expected_lse = values_of(lse);
    fill(arguments.out, kNan);
    fill(lse, kNan);
    // Workspace starts as NaN, and ends where a sanitizer can see.
    const auto allocate = [&](std::size_t bytes) {
      return t.poisoned(kInt8, {static_cast<std::int64_t>(bytes)}).data;
    };
    call(arguments, {.allocate = allocate, .backend = GetParam()});
    EXPECT_TRUE(near(arguments.out, expected, tolerance_of(arguments.out.dtype)));
    EXPECT_TRUE(near(lse, expected_lse, tolerance_of(kFloat32)));
  }

  std::vector<AttentionOptions> every_option(int batch, int heads) {
    const TensorView slopes = t.of(kFloat32, {batch, heads}, {0.01, 0.02, 0.05});
    const TensorView sinks = t.normal(kBFloat16, {heads});
    return {{},
            {.causal = true},
            {.window = {.left = 37, .right = 5}},
            {.scale = -0.2, .softcap = 1.5},
            {.softcap = 1000},
            {.alibi_slopes = slopes},
            {.causal = true,
             .window = {.left = 130},
             .softcap = 3,
             .sinks = sinks,
             .alibi_slopes = slopes}};
  }

  Tensors t;
};

TEST_P(Cpu, Lengths) {
  for (const int queries : {1, 2, 3, 4, 5, 8, 9, 17, 24, 25, 49, 193}) {
    for (const int keys : {1, 7, 33, 128, 129}) {
      SCOPED_TRACE(::testing::Message() << queries << " x " << keys);
      AttentionArguments a =
          t.dense({.batch = 1, .heads = 1, .kv_heads = 1, .queries = queries, .keys = keys});
      compare(a);
      a.options.causal = true;
      compare(a);
    }
  }
}

TEST_P(Cpu, HeadDimsAndTypes) {
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
    for (const auto& [dim, value_dim] : {std::pair{1, 3}, {19, 41}, {64, 72}, {576, 512}}) {
      for (const int queries : {1, 13}) {
        SCOPED_TRACE(::testing::Message() << name_of(dtype) << ' ' << dim << ' ' << queries);
        compare(t.dense({.batch = 1,
                         .queries = queries,
                         .keys = 40,
                         .dim = dim,
                         .value_dim = value_dim,
                         .dtype = dtype}));
      }
    }
  }
}

TEST_P(Cpu, OptionsInEveryLayout) {
  const Tensors::Sizes sizes{.heads = 6, .queries = 80, .keys = 300};
  AttentionArguments dense = t.dense({.batch = 3, .heads = 6, .queries = 20, .keys = 150});
  VarlenAttentionArguments packed = t.packed(sizes, {0, 1, 70, 77}, {0, 140, 295, 298});
  PagedAttentionArguments paged = t.paged(sizes, {0, 1, 70, 77}, {300, 155, 3}, 7, kFloat32);
  for (const AttentionOptions& options : every_option(3, 6)) {
    dense.options = packed.options = paged.options = options;
    compare(dense);
    compare(packed);
    compare(paged);
  }
}

TEST_P(Cpu, Masks) {
  for (const int queries : {1, 30}) {
    AttentionArguments a = t.dense({.queries = queries, .keys = 270});
    for (const DType dtype : {kBool, kFloat16, kBFloat16, kFloat32, kFloat64}) {
      const TensorView full = t.normal(dtype, {2, 4, queries, 270});
      fill(narrowed(full, 3, 0, 128), -kInf);
      fill(narrowed(full, 3, 256, 14), dtype == kBool ? 1 : 0);
      for (const TensorView& mask :
           {full, t.normal(dtype, {2, 1, 1, 270}), t.normal(dtype, {queries, 1}),
            t.normal(dtype, {270, queries}).transposed(0, 1)}) {
        a.mask = mask;
        compare(a);
      }
    }
  }
}

TEST_P(Cpu, StridedAndReversedViews) {
  AttentionArguments a = t.dense({.queries = 11, .keys = 9});
  a.q = t.normal(kFloat32, {2, 4, 8, 11}).transposed(2, 3);
  a.k = narrowed(a.k, 2, 8, 9);
  a.k.strides[2] *= -1;
  a.v.strides[3] = 0;
  a.out = t.poisoned(kFloat32, {8, 4, 11, 2}).transposed(0, 3);
  compare(a);
}

TEST_P(Cpu, QuantisedCaches) {
  for (const DType q_type : {kFloat16, kFloat8E4M3}) {
    for (const DType cache_type : {kFloat8E4M3, kFloat8E5M2}) {
      PagedAttentionArguments a = t.paged({.queries = 12, .keys = 70, .dim = 20, .dtype = q_type},
                                          {0, 1, 12}, {70, 33}, 16, cache_type);
      a.q_scale = 1.5F;
      a.k_scale = t.of(kFloat32, {2}, {0.25, 0.75});
      a.v_scale = t.of(kFloat32, {2, 2}, {1, 2, 3, 4}).transposed(0, 1);
      compare(a);
      a.out = t.poisoned(kFloat8E4M3, {12, 4, 8});
      a.out_scale = 0.002F;
      compare(a);
    }
  }
}

TEST_P(Cpu, ReadsEveryEightBitCode) {
  for (const DType dtype : {kFloat8E4M3, kFloat8E5M2}) {
    const PagedAttentionArguments a = t.paged(
        {.heads = 1, .kv_heads = 1, .queries = 1, .keys = 1, .value_dim = 256, .dtype = kFloat16},
        {0, 1}, {1}, 1, dtype);
    for (int code = 0; code < 256; ++code) static_cast<std::uint8_t*>(a.v_cache.data)[code] = code;
    call(a, {.backend = GetParam()});
    const Values actual = values_of(a.out);
    const Values expected = values_of(a.v_cache);
    for (int code = 0; code < 256; ++code) {
      EXPECT_TRUE(std::isnan(expected[code]) ? std::isnan(actual[code])
                                             : actual[code] == expected[code])
          << code;
    }
  }
}

TEST_P(Cpu, Merges) {
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
    compare(MergeAttentionArguments{.out_a = t.normal(dtype, {2, 3, 5, 600}),
                                    .lse_a = t.normal(kFloat32, {2, 3, 5}),
                                    .out_b = t.normal(dtype, {2, 5, 3, 600}).transposed(1, 2),
                                    .lse_b = t.normal(kFloat32, {2, 3, 5}),
                                    .out = t.poisoned(dtype, {2, 3, 5, 600}),
                                    .lse = t.poisoned(kFloat32, {2, 3, 5})});
  }
}

TEST_P(Cpu, CacheWritesMatchTheReferenceExactly) {
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2}) {
    const TensorView pool = t.of(dtype, {3, 4, 8, 100}, {0});
    const WriteKvCacheArguments a{.k = t.normal(kBFloat16, {50, 8, 61}),
                                  .v = t.normal(kBFloat16, {50, 8, 39}),
                                  .k_cache = narrowed(pool, 3, 0, 61),
                                  .v_cache = narrowed(pool, 3, 61, 39),
                                  .slots = t.of(kInt64, {50}, {7, 2, -1, 11, 4, 7}),
                                  .k_scale = 0.003F};
    call(a, {.backend = "reference"});
    const Values expected = values_of(pool);
    fill(pool, 0);
    call(a, {.backend = GetParam(), .threads = 3});
    EXPECT_TRUE(near(pool, expected, 0));
  }
}

TEST_P(Cpu, BitsDoNotDependOnThreadsOrBatch) {
  VarlenAttentionArguments a =
      t.packed({.queries = 301, .keys = 900}, {0, 1, 200, 301}, {0, 300, 700, 900});
  a.options = {.causal = true, .window = {.left = 150}};
  call(a, {.backend = GetParam(), .threads = 1});
  const Values expected = values_of(a.out);
  for (const int threads : {2, 3, 7}) {
    fill(a.out, kNan);
    call(a, {.backend = GetParam(), .threads = threads});
    EXPECT_TRUE(near(a.out, expected, 0));
  }

  const TensorView second = narrowed(a.out, 0, 1, 199);
  const Values among_others = values_of(second);
  a.cu_seqlens_q = t.indices({1, 200});
  a.cu_seqlens_k = t.indices({300, 700});
  call(a, {.backend = GetParam()});
  EXPECT_TRUE(near(second, among_others, 0));
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, Cpu, ::testing::ValuesIn(cpu_operators()));

}  // namespace
}  // namespace tilewright::testing
