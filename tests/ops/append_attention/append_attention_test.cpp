// append_attention through the public C++ API.
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

/// One new token after one old key, in a page of three slots. RoPE turns it by a quarter.
struct Step {
  using Head = std::array<float, 2>;
  using Page = std::array<float, 6>;

  // Tuning holds for aligned tensors.
  alignas(16) Head q{0, 0};
  alignas(16) Head out{};
  alignas(16) Page k_cache{1, 1, -1, -1, -1, -1};
  alignas(16) Page v_cache{2, 4, -1, -1, -1, -1};
  Head k{3, 4}, v{10, 20};
  std::array<float, 2> cos_sin{0, 1}, weight{1, 2};
  std::array<std::int32_t, 2> starts{0, 1};
  std::int32_t length = 2, page = 0, position = 0;

  AppendAttentionArguments arguments() {
    using enum DType;
    return {.q = TensorView::contiguous(q.data(), kFloat32, {1, 1, 2}),
            .k = TensorView::contiguous(k.data(), kFloat32, {1, 1, 2}),
            .v = TensorView::contiguous(v.data(), kFloat32, {1, 1, 2}),
            .k_cache = TensorView::contiguous(k_cache.data(), kFloat32, {1, 3, 1, 2}),
            .v_cache = TensorView::contiguous(v_cache.data(), kFloat32, {1, 3, 1, 2}),
            .cu_seqlens_q = TensorView::contiguous(starts.data(), kInt32, {2}),
            .kv_lens = TensorView::contiguous(&length, kInt32, {1}),
            .block_table = TensorView::contiguous(&page, kInt32, {1, 1}),
            .out = TensorView::contiguous(out.data(), kFloat32, {1, 1, 2}),
            .positions = TensorView::contiguous(&position, kInt32, {1}),
            .cos_sin = TensorView::contiguous(cos_sin.data(), kFloat32, {1, 2}),
            .k_norm = TensorView::contiguous(weight.data(), kFloat32, {2}),
            .norm_eps = 3.5};  // The mean square is 12.5, so the norm divides by 4.
  }
};

TEST(AppendAttention, StoresTheTransformedKeyAndAttendsToIt) {
  for (const char* backend : {"cpu", "reference"}) {
    Step step;
    append_attention(step.arguments(), {.backend = backend});
    EXPECT_EQ(step.k_cache, (Step::Page{1, 1, -2, 0.75F, -1, -1}));
    EXPECT_EQ(step.v_cache, (Step::Page{2, 4, 10, 20, -1, -1}));
    EXPECT_EQ(step.out, (Step::Head{6, 12}));
    EXPECT_EQ(step.k, Step().k);
  }
}

TEST(AppendAttention, AsksOnceForTheWorkspaceThatItAnnounces) {
  Step step;
  std::vector<std::vector<std::byte>> blocks;
  const Context context{
      .allocate = [&](std::size_t bytes) { return blocks.emplace_back(bytes).data(); }};
  append_attention(step.arguments(), context);
  ASSERT_EQ(blocks.size(), 1);
  EXPECT_EQ(blocks.front().size(), workspace_size(step.arguments()));
  EXPECT_EQ(blocks.front().size(), get_operators(step.arguments()).front().workspace_bytes);
}

TEST(AppendAttention, FollowsTheTuningOfPagedAttention) {
  Step step;
  AppendAttentionArguments arguments = step.arguments();
  const std::vector untuned = get_operators(arguments);
  const AttentionShape shape{.heads = 1,
                             .kv_heads = 1,
                             .q_len = 1,
                             .kv_len = 3,
                             .dim = 2,
                             .value_dim = 2,
                             .page_size = 3,
                             .causal = true,
                             .dtype = DType::kFloat32};
  const std::vector<TuningEntry> entries{
      {.shape = shape, .device = tuning_name(Device::cpu()), .operator_name = untuned.back().name}};
  EXPECT_TRUE(install_tuning(entries).empty());
  EXPECT_EQ(get_operators(arguments).front().name, untuned.back().name);
  arguments.options.batch_invariant = true;
  EXPECT_EQ(get_operators(arguments).front().name, untuned.front().name);
  install_tuning({});
}

TEST(AppendAttention, WritesNothingIfTheLengthLeavesOutTheNewToken) {
  Step step;
  step.length = 0;
  EXPECT_THROW(append_attention(step.arguments()), InvalidArgument);
  EXPECT_EQ(step.k_cache, Step().k_cache);
  EXPECT_EQ(step.v_cache, Step().v_cache);
}

}  // namespace
}  // namespace tilewright
