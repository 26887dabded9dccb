// The consumer's mainloop for 16-bit weights. As in the large kernel, wgmma's A is 64 columns of b,
// and its B is all the rows of a.
//
// An RMS norm is x * weight / rms(x), and needs no pass of its own. Its weights multiply b, which
// for that goes through registers. The squares of a are summed while the MMAs run. And the division
// is the same along a row of the output, so it waits for the epilogue. That takes bf16's range.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "ops/gemm/hopper/skinny/sums.cuh"

namespace tilewright::cuda::skinny_gemm {

template <class Element, Config C>
class Mainloop {
 public:
  TW_DEVICE Mainloop(const Params& params, Sums<C.rows>& sums) : params_(params), sums_(sums) {}

  TW_DEVICE void run(int k_blocks) {
    ptx::discard(sums_.products.values);
    if constexpr (!kIsHalf<Element>) {
      if (params_.problem.norm.exists()) return loop</*Normalises=*/true>(k_blocks);
    }
    loop</*Normalises=*/false>(k_blocks);
  }

 private:
  using Panel = SharedTile<kConsumerColumns, kPanelColumns>;
  static constexpr int kPanels = kBlockK / kPanelColumns;
  static constexpr int kSteps = kBlockK / 16;  ///< One wgmma each.
  static constexpr int kStepsInPanel = kSteps / kPanels;

  template <bool Normalises>
  TW_DEVICE void loop(int k_blocks) {
    const int handoff = max(k_blocks - params_.handoff_k_blocks, 0);
    int k_block = 0;
    TW_NO_UNROLL do {
      if (k_block == handoff) ptx::pdl_launch_dependents();
      barriers().full[stage_.slot].wait(stage_.parity);
      if constexpr (Normalises) {
        FragmentA<kBlockK> b = load_weighted();
        multiply([&](int step) -> const std::uint32_t* { return b.step(step); }, k_block > 0);
        add_squares();
      } else {
        multiply([&](int step) { return describe(b_panel(step), step); }, k_block > 0);
      }
      // Memory sets the pace, so a stage is worth more to the loaders than an overlap is to us.
      finish<0>(sums_.products);
      __syncwarp();
      barriers().empty[stage_.slot].arrive(lane_index() == 0);
      stage_.advance(params_);
    }
    while (++k_block < k_blocks);
  }

  [[nodiscard]] TW_DEVICE std::uint32_t b_panel(int step) const {
    return ptx::shared_address(stage_.b_panel(params_, step / kStepsInPanel));
  }
  [[nodiscard]] TW_DEVICE std::uint32_t a_panel(int step) const {
    return b_panel(step) + kBPanelBytes;
  }
  static TW_DEVICE std::uint64_t describe(std::uint32_t panel, int step) {
    return Descriptor(panel, 0).at(step % kStepsInPanel * 32);
  }

  /// b_of(step) is a descriptor, or registers.
  template <class BOf>
  TW_DEVICE void multiply(BOf b_of, bool add) const {
    ptx::wgmma_fence();
    TW_UNROLL for (int step = 0; step < kSteps; ++step) {
      ptx::Wgmma<C.rows>::template issue<kIsHalf<Element>, false>(
          sums_.products.values, b_of(step), describe(a_panel(step), step), add || step > 0);
    }
    ptx::wgmma_commit();
  }

  /// b * (weight + offset), with one rounding: the offset is 0 or 1.
  [[nodiscard]] TW_DEVICE FragmentA<kBlockK> load_weighted() const {
    const int lane = lane_index();
    const int in_b = Panel::offset((threadIdx.x / 32 * 16) + (lane & 15), lane >> 4 << 3);
    const int in_weights = Panel::offset(params_.rows, lane & 24);  // For all eight rows.
    FragmentA<kBlockK> b;
    std::uint32_t weights[2 * kSteps];
    TW_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int k = step % kStepsInPanel * 16;
      ptx::load_matrices(b.step(step), b_panel(step) + Panel::shifted(in_b, k));
      if (step % 2 == 0) {
        ptx::load_matrices(weights + (2 * step), a_panel(step) + Panel::shifted(in_weights, k));
      }
    }
    const auto weigh = [&](auto times) {
      TW_UNROLL for (int i = 0; i < 4 * kSteps; ++i) {
        auto& pair = reinterpret_cast<__nv_bfloat162&>(b.pairs[i]);
        pair = times(pair, reinterpret_cast<__nv_bfloat162&>(weights[i / 2]));
      }
    };
    params_.problem.norm.weight_offset == 0.0F
        ? weigh([](const auto& pair, const auto& weight) { return __hmul2(pair, weight); })
        : weigh([](const auto& pair, const auto& weight) { return __hfma2(pair, weight, pair); });
    ptx::pin(b.pairs);
    return b;
  }

  /// The swizzle only reorders a row's chunks, which a sum does not mind.
  TW_DEVICE void add_squares() const {
    TW_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      const auto* a =
          reinterpret_cast<Chunk<Element>*>(stage_.b_panel(params_, panel) + kBPanelBytes);
      TW_UNROLL for (int i = 0; i < C.rows / 16; ++i) {
        sums_.squares[i] += sum_of_squares(a[(i * kWarpgroupThreads) + threadIdx.x]);
      }
    }
  }

  const Params& params_;
  Sums<C.rows>& sums_;
  Stage stage_;
};

}  // namespace tilewright::cuda::skinny_gemm
