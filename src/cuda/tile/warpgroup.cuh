// MMAs of whole tiles by a warpgroup: four warps, with 16 rows each. They run in the
// background, and their registers are not to be touched until finish() names them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace tilewright::cuda {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;

/// The shuffle tells the compiler that all lanes agree, which frees the uniform registers for use.
TW_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// One wgmma, over 16 columns of its operands.
template <class Element, bool TransposedB, int N, class A>
TW_DEVICE void issue_step(Accumulator<N>& result, A a, std::uint64_t b, bool add) {
  if constexpr (std::is_same_v<Element, E4M3Pair>) {
    static_assert(!TransposedB, "fp8 operands must have K contiguous");
    ptx::Wgmma<N>::template issue_float8<true, true>(result.values, a, b, add);
  } else {
    ptx::Wgmma<N>::template issue<kIsHalf<Element>, TransposedB>(result.values, a, b, add);
  }
}

/// An A operand in shared memory, with a copy of its first `Held` columns in registers. wgmma
/// reads shared memory anew for every MMA, so holding what is used often saves power.
template <int Columns, int Held>
class HeldOperandA {
 public:
  explicit TW_DEVICE HeldOperandA(const SharedTile<kWarpgroupRows, Columns>& tile) : tile_(tile) {}

  TW_DEVICE void load(int warp) {
    if constexpr (Held > 0) {
      const std::uint32_t first = tile_.fragment_address(16 * warp);
      TW_UNROLL for (int step = 0; step < Held / 16; ++step) {
        ptx::load_matrices(held_.step(step), tile_.shifted(first, 16 * step));
      }
      ptx::pin(held_.pairs);
    }
  }

  /// Issues result = this x the transpose of b's first N rows, at most `Widest` at a time.
  template <class Element, int Widest = 256, int N, int Rows>
  TW_DEVICE void times_transposed(const SharedTile<Rows, Columns>& b, Accumulator<N>& result) {
    constexpr int kWidth = min(N, Widest);
    auto* parts = reinterpret_cast<Accumulator<kWidth>*>(&result);
    const Descriptor left = tile_.descriptor();
    const Descriptor right = b.descriptor();
    ptx::discard(result.values);
    ptx::wgmma_fence();
    TW_UNROLL for (int step = 0; step < Columns / 16; ++step) {
      const auto issue = [&](auto a) {
        TW_UNROLL for (int n = 0; n < N; n += kWidth) {
          issue_step<Element, false>(parts[n / kWidth], a, right.at(b.offset(n, 16 * step)),
                                     step > 0);
        }
      };
      step < Held / 16 ? issue(held_.step(step)) : issue(left.at(tile_.offset(0, 16 * step)));
    }
    ptx::wgmma_commit();
  }

 private:
  const SharedTile<kWarpgroupRows, Columns>& tile_;
  FragmentA<max(Held, 16)> held_;
};

/// Issues result = a x b, or result += a x b. If `halved`, only over the first half of K. An fp8 b
/// must be stored as its transpose. No instruction takes more than `Widest` of the N columns.
template <class Element, int Widest = 256, int K, int N, int Rows, int Columns>
TW_DEVICE void multiply(FragmentA<K>& a, const SharedTile<Rows, Columns>& b, Accumulator<N>& result,
                        bool add, bool halved) {
  constexpr bool kRowsAreK = !std::is_same_v<Element, E4M3Pair>;
  static_assert(kRowsAreK ? Rows == K && Columns == N : Rows == N && Columns == K);
  constexpr int kWidth = min(N, Widest);
  auto* parts = reinterpret_cast<Accumulator<kWidth>*>(&result);
  const Descriptor right = b.descriptor();
  const auto issue = [&](int first, int end) {
    ptx::wgmma_fence();
    TW_UNROLL for (int step = first; step < end; ++step) {
      TW_UNROLL for (int n = 0; n < N; n += kWidth) {
        const int offset = kRowsAreK ? b.offset(16 * step, n) : b.offset(n, 16 * step);
        issue_step<Element, kRowsAreK>(parts[n / kWidth], a.step(step), right.at(offset),
                                       add || step > 0);
      }
    }
    ptx::wgmma_commit();
  };
  ptx::pin(a.pairs);
  ptx::pin(result.values);
  halved ? issue(0, K / 32) : issue(0, K / 16);
}

/// Waits for all but the latest `Pending` MMAs. `result` is that of the last one to end.
template <int Pending, int N>
TW_DEVICE void finish(Accumulator<N>& result) {
  ptx::wgmma_wait<Pending>();
  ptx::pin(result.values);
}

}  // namespace tilewright::cuda
