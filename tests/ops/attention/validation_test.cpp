// Each wrong argument is refused by name, before anything is written.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "assertions.h"
#include "ops/all.h"

namespace tilewright::testing {
namespace {

class Validation : public ::testing::Test {
 protected:
  /// Spoils a copy of valid arguments.
  template <class Arguments, class Change>
  void expect(Arguments arguments, const char* text, Change change) {
    const TensorView output = output_of(arguments);
    change(arguments);
    EXPECT_TRUE(rejects(arguments, text)) << text;
    EXPECT_TRUE(std::ranges::all_of(values_of(output), [](double x) { return std::isnan(x); }))
        << text;
  }

  static TensorView output_of(const auto& arguments) { return arguments.out; }
  static TensorView output_of(const WriteKvCacheArguments& arguments) { return arguments.k_cache; }

  TensorView floats(Shape shape) { return t.poisoned(kFloat32, shape); }

  Tensors t;
  AttentionArguments dense = t.dense({});
  VarlenAttentionArguments packed = t.packed({}, {0, 1, 3}, {0, 2, 5});
  PagedAttentionArguments paged =
      t.paged({.keys = 8, .dtype = kFloat16}, {0, 1, 3}, {7, 2}, 4, kFloat16);
  WriteKvCacheArguments write{.k = t.normal(kFloat32, {2, 2, 8}),
                              .v = t.normal(kFloat32, {2, 2, 8}),
                              .k_cache = floats({3, 4, 2, 8}),
                              .v_cache = floats({3, 4, 2, 8}),
                              .slots = t.indices({0, 11})};
  MergeAttentionArguments merge{.out_a = floats({3, 2, 8}),
                                .lse_a = floats({2, 3}),
                                .out_b = floats({3, 2, 8}),
                                .lse_b = floats({2, 3}),
                                .out = floats({3, 2, 8}),
                                .lse = floats({2, 3})};
};

TEST_F(Validation, Shapes) {
  expect(dense, "q has shape [2, 4, 3], but must have 4 dimensions", [](auto& a) { a.q.rank = 3; });
  expect(dense, "k has 7 dimensions", [](auto& a) { a.k.rank = 7; });
  expect(dense, "k has shape [1, 2, 5, 8], but must have shape [B,Hkv,Sk,D] = [2, 2, 5, 8]",
         [](auto& a) { a.k.shape[0] = 1; });
  expect(dense, "v has shape [2, 2, 4, 8]", [](auto& a) { a.v.shape[2] = 4; });
  expect(dense, "out has shape [2, 4, 3, 7]", [](auto& a) { a.out.shape[3] = 7; });
  expect(dense, "q has 3 heads, but must have a multiple of k's 2",
         [](auto& a) { a.q.shape[1] = 3; });
  expect(dense, "multiple of k's 0", [](auto& a) { a.k.shape[1] = 0; });
  expect(dense, "q has head dim 577", [&](auto& a) { a.q = floats({2, 4, 3, 577}); });
  expect(dense, "v has head dim 513", [&](auto& a) { a.v = floats({2, 2, 5, 513}); });
  expect(dense, "q has head dim 0", [](auto& a) { a.q.shape[3] = 0; });
  expect(dense, "each size must be from 0 to", [](auto& a) { a.k.shape[2] = kMaxLength + 1; });
  expect(dense, "each size must be from 0 to", [](auto& a) { a.k.shape[2] = -1; });
  expect(packed, "lse has shape [3, 4]", [&](auto& a) { a.lse = floats({3, 4}); });
  expect(packed, "cu_seqlens_q has shape [0]", [](auto& a) { a.cu_seqlens_q.shape[0] = 0; });
  expect(packed, "cu_seqlens_k has shape [2]", [](auto& a) { a.cu_seqlens_k.shape[0] = 2; });
  expect(paged, "kv_lens has shape [1]", [](auto& a) { a.kv_lens.shape[0] = 1; });
  expect(paged, "block_table has shape [1, 2]", [](auto& a) { a.block_table.shape[0] = 1; });
  expect(paged, "v_cache has shape [4, 2, 2, 8]", [](auto& a) { a.v_cache.shape[1] = 2; });
  expect(write, "slots has shape [1]", [](auto& a) { a.slots.shape[0] = 1; });
  expect(write, "k_cache has shape [3, 4, 1, 8]", [](auto& a) { a.k_cache.shape[2] = 1; });
  expect(merge, "out_b has shape [2, 2, 8]", [](auto& a) { a.out_b.shape[0] = 2; });
  expect(merge, "lse_b has shape [3, 2]", [](auto& a) { a.lse_b = a.lse_b.transposed(0, 1); });
}

TEST_F(Validation, TypesAndDevices) {
  expect(dense, "q has dtype int32, but must be float16, bfloat16, float32 or float8_e4m3fn",
         [](auto& a) { a.q.dtype = kInt32; });
  expect(dense, "v has dtype float16, but must be float32", [](auto& a) { a.v.dtype = kFloat16; });
  expect(dense, "lse has dtype float16", [&](auto& a) { a.lse = t.poisoned(kFloat16, {2, 4, 3}); });
  expect(dense, "k is on device cuda:1, but must be on cpu",
         [](auto& a) { a.k.device = Device::cuda(1); });
  expect(packed, "cu_seqlens_q has dtype float32",
         [](auto& a) { a.cu_seqlens_q.dtype = kFloat32; });
  expect(paged, "k_cache has dtype bfloat16", [](auto& a) { a.k_cache.dtype = kBFloat16; });
  expect(paged, "k_cache has dtype float16", [](auto& a) { a.q.dtype = kFloat8E4M3; });
  expect(paged, "out has dtype bfloat16", [](auto& a) { a.out.dtype = kBFloat16; });
  expect(write, "v_cache has dtype float16", [](auto& a) { a.v_cache.dtype = kFloat16; });
  expect(merge, "out has dtype float16", [](auto& a) { a.out.dtype = kFloat16; });
}

TEST_F(Validation, Memory) {
  expect(dense, "k has a null address", [](auto& a) { a.k.data = nullptr; });
  expect(dense, "must be aligned to 4 bytes",
         [](auto& a) { a.q.data = static_cast<char*>(a.q.data) + 2; });
  expect(dense, "v has strides", [](auto& a) { a.v.strides[0] = INT64_MIN; });
  expect(dense, "out overlaps itself", [](auto& a) { a.out.strides[1] = 0; });
  expect(dense, "out overlaps itself", [](auto& a) { a.out.strides[2] = 7; });
  expect(dense, "out overlaps q", [](auto& a) { a.q = a.out; });
  expect(dense, "out overlaps v", [](auto& a) { a.v.data = a.out.data; });
  expect(dense, "out overlaps lse",
         [](auto& a) { a.lse = TensorView::contiguous(a.out.data, kFloat32, {2, 4, 3}); });
  expect(paged, "out overlaps kv_lens", [](auto& a) { a.kv_lens.data = a.out.data; });
  expect(write, "k_cache overlaps v_cache", [](auto& a) { a.v_cache = a.k_cache; });
  expect(merge, "lse overlaps lse_a", [](auto& a) { a.lse_a = a.lse; });
}

TEST_F(Validation, Options) {
  expect(dense, "scale is nan", [](auto& a) { a.options.scale = kNan; });
  expect(dense, "scale is 1e+300", [](auto& a) { a.options.scale = 1e300; });
  for (const double cap : {0.0, -1.0, kInf, kNan, 1e-60}) {
    expect(packed, "softcap is", [cap](auto& a) { a.options.softcap = cap; });
  }
  expect(dense, "window is (-2, -1)", [](auto& a) { a.options.window.left = -2; });
  expect(dense, "sinks has shape [2]", [&](auto& a) { a.options.sinks = floats({2}); });
  expect(packed, "alibi_slopes has shape [3, 4]",
         [&](auto& a) { a.options.alibi_slopes = floats({3, 4}); });
  expect(dense, "mask has shape [5, 3], but must broadcast to [B,H,Sq,Sk] = [2, 4, 3, 5]",
         [&](auto& a) { a.mask = floats({5, 3}); });
  expect(dense, "mask has dtype int32", [&](auto& a) { a.mask = t.indices({1}); });
  expect(paged, "k_scale has shape [4]", [&](auto& a) { a.k_scale = floats({4}); });
  expect(paged, "v_scale has shape [3, 2]", [&](auto& a) { a.v_scale = floats({3, 2}); });
  expect(paged, "q_scale has dtype int32", [&](auto& a) { a.q_scale = t.indices({1}); });
  expect(paged, "out_scale is 0", [](auto& a) { a.out_scale = 0.0F; });
  expect(write, "k_scale has shape [2, 2]", [&](auto& a) { a.k_scale = floats({2, 2}); });
}

TEST_F(Validation, IndexValues) {
  expect(packed, "cu_seqlens_q[2] is 1, but must be at least the 2",
         [&](auto& a) { a.cu_seqlens_q = t.indices({0, 2, 1}); });
  expect(packed, "cu_seqlens_q[0] is -1", [&](auto& a) { a.cu_seqlens_q = t.indices({-1, 2, 3}); });
  expect(packed, "cu_seqlens_k[2] is 4294967296",
         [&](auto& a) { a.cu_seqlens_k = t.indices({0, 0, 0x1p32}, kInt64); });
  expect(paged, "kv_lens[0] is 9", [&](auto& a) { a.kv_lens = t.indices({9, 2}); });
  expect(paged, "block_table[1, 1] is -1", [&](auto& a) { a.kv_lens = t.indices({7, 5}); });
  expect(paged, "block_table[0, 0] is 4",
         [&](auto& a) { a.block_table = t.of(kInt64, {2, 2}, {4}); });
  expect(write, "slots[1] is 12", [&](auto& a) { a.slots = t.indices({0, 12}); });
}

TEST_F(Validation, APageMayBeMissingOnlyIfNoQuerySeesIt) {
  set(paged.block_table, 0, -1);  // Keys 0 to 3; the one query is at 6.
  expect(paged, "block_table[0, 0] is -1", [](auto& a) { a.options.window.left = 3; });
  paged.options.window.left = 2;
  EXPECT_NO_THROW(call(paged));
}

TEST_F(Validation, WindowsBecomeBands) {
  dense.options.window = {.left = INT64_MAX, .right = 3};
  EXPECT_EQ(validate(dense).band.left, Band::kOpen);
  EXPECT_EQ(validate(dense).band.right, 3);
  dense.options.causal = true;
  EXPECT_EQ(validate(dense).band.right, 0);
}

TEST_F(Validation, OnlyAPagedCallIsCausalUnlessItSaysOtherwise) {
  dense.options = packed.options = paged.options = {.scale = 1.0};
  EXPECT_EQ(validate(dense).band.right, Band::kOpen);
  EXPECT_EQ(validate(packed).band.right, Band::kOpen);
  EXPECT_EQ(validate(paged).band.right, 0);
  paged.options = {.causal = false};
  EXPECT_EQ(validate(paged).band.right, Band::kOpen);
}

TEST_F(Validation, AGivenCIsAddedUnlessBetaSaysOtherwise) {
  GemmArguments product{.a = t.of(kFloat32, {1, 1}, {2}),
                        .b = t.of(kFloat32, {1, 1}, {3}),
                        .out = floats({1, 1}),
                        .c = t.of(kFloat32, {1, 1}, {10})};
  gemm(product);
  EXPECT_EQ(values_of(product.out), Values{16});
  product.beta = 0;
  gemm(product);
  EXPECT_EQ(values_of(product.out), Values{6});
}

TEST_F(Validation, ValuesMayBeTheLeadingColumnsOfKeys) {
  write.v = narrowed(write.k, 2, 0, 4);
  write.v_cache = narrowed(write.k_cache, 3, 0, 4);
  expect(write, "k_cache overlaps v_cache", [](auto& a) { a.v_scale = 2.0F; });
  EXPECT_NO_THROW(call(write));
}

}  // namespace
}  // namespace tilewright::testing
