// Sparse attention through the public C++ API, and the index arithmetic of its GPU kernels.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "ops/sparse_attention/portable/plan.h"
#include "tilewright/tilewright.h"

namespace tilewright {
namespace {

using cuda::sparse::kBlockKeys;
using cuda::sparse::ListWalk;
using enum DType;

TEST(SparseAttention, AveragesWhatWasWrittenUnderAQueryOfZeros) {
  for (const char* backend : {"cpu", "reference"}) {
    std::vector<float> keys(512, 1.0F);
    keys.resize(1024, 4.0F);
    std::vector<std::uint8_t> bytes(2 * 2 * 584, 0xFF);
    std::array slots{3, 0};
    const TensorView cache = TensorView::contiguous(bytes.data(), kUInt8, {2, 2, 1, 584});
    write_sparse_cache({.kv = TensorView::contiguous(keys.data(), kFloat32, {2, 512}),
                        .cache = cache,
                        .slots = TensorView::contiguous(slots.data(), kInt32, {2}),
                        .layout = CacheLayout::kV4},
                       {.backend = backend});

    std::vector<std::uint16_t> q(512);
    std::vector<std::uint16_t> out(512);
    std::array indices{3, -1, 0, 3};
    sparse_attention({.q = TensorView::contiguous(q.data(), kBFloat16, {1, 1, 512}),
                      .cache = cache,
                      .indices = TensorView::contiguous(indices.data(), kInt32, {1, 4}),
                      .out = TensorView::contiguous(out.data(), kBFloat16, {1, 1, 512}),
                      .layout = CacheLayout::kV4},
                     {.backend = backend});
    constexpr std::uint16_t kTwo = 0x4000;
    EXPECT_EQ(out, std::vector(512, kTwo));
  }
}

TEST(SparsePlan, SplitsVisitEachEntryOnceAndInOrder) {
  for (const ListWalk walk : {ListWalk{}, {1, 0}, {0, 33}, {32, 32}, {70, 500}, {2048, 0}}) {
    std::vector<std::pair<int, int>> wanted(walk.length + walk.extra_length);
    for (int i = 0; i < std::ssize(wanted); ++i) {
      wanted[i] = i < walk.length ? std::pair(0, i) : std::pair(1, i - walk.length);
    }
    for (const int splits : {1, 3, 32}) {
      std::vector<std::pair<int, int>> seen;
      for (int split = 0; split < splits; ++split) {
        const Range blocks = walk.share(split, splits);
        for (int i = blocks.begin * kBlockKeys; i < blocks.end * kBlockKeys; ++i) {
          const ListWalk::Entry entry = walk.entry(i / kBlockKeys, i % kBlockKeys);
          if (entry.counts) seen.emplace_back(entry.list, entry.index);
        }
      }
      EXPECT_EQ(seen, wanted);
    }
    EXPECT_FALSE(walk.entry(walk.blocks(), 0).counts);
  }
}

TEST(SparsePlan, OnlyABatchThatLeavesTheGpuIdleIsSplit) {
  using cuda::sparse::splits_for;
  SparseAttentionProblem problem;
  problem.lists[0].width = 2048;
  EXPECT_GE(splits_for(problem, 1, 132), 16);
  EXPECT_EQ(splits_for(problem, 64, 264), 4);
  EXPECT_EQ(splits_for(problem, 132, 132), 1);
  EXPECT_EQ(splits_for(problem, 16384, 132), 1);
  problem.batch_invariant = true;
  EXPECT_EQ(splits_for(problem, 1, 132), 1);
}

}  // namespace
}  // namespace tilewright
