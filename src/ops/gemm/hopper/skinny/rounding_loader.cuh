// a's loader, where fp8 weights ask for an input that is rounded to e4m3. A tile has one row, which
// this warp rounds on its way to the stages. It multiplies the codes by their scale again, so the
// consumers widen the weights as they do for any 16-bit input.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"
#include "ops/quantize/block_scale.cuh"

namespace tilewright::cuda::skinny_gemm {

/// For a whole warp. Each half takes every other k-block.
template <class Element, class Policy>
class RoundingLoader {
 public:
  TW_DEVICE RoundingLoader(const Params& params, const Tile& tile, const Policy& policy)
      : params_(params), tile_(tile), policy_(policy) {}

  TW_DEVICE void run() {
    if (tile_.k_blocks.size() == 0) return;
    Stage stage;
    ptx::pdl_wait();
    fetch(tile_.k_blocks.begin);
    TW_NO_UNROLL for (int number = tile_.k_blocks.begin; number < tile_.k_blocks.end; number += 2) {
      const Chunk<Element> chunk = rounded();
      fetch(number + 2);
      TW_NO_UNROLL for (int half = 0; half < min(tile_.k_blocks.end - number, 2); ++half) {
        barriers().empty[stage.slot].wait(stage.parity ^ 1);
        auto* row =
            reinterpret_cast<Chunk<Element>*>(stage.a_panel(params_, own_k() / kPanelColumns));
        if (own_half() == half) row[own_k() % kPanelColumns / kChunkSize] = chunk;
        __syncwarp();
        barriers().full[stage.slot].arrive(lane_index() == 0);
        stage.advance(params_);
      }
    }
  }

 private:
  static_assert(kBlockK == kScaleBlock);

  static TW_DEVICE int own_half() { return lane_index() / kScaleBlockThreads; }
  static TW_DEVICE int own_k() { return lane_index() % kScaleBlockThreads * kChunkSize; }

  TW_DEVICE void fetch(int first_k_block) {
    const GemmProblem& problem = params_.problem;
    const KBlock block(params_, min(first_k_block + own_half(), tile_.k_blocks.end - 1));
    const Element* row = static_cast<const Element*>(problem.a.data) +
                         (policy_.matrix_of_a() * problem.a.batch) + (block.segment * problem.k);
    const int k = block.first_k + own_k();
    fetched_ = k < problem.k ? *reinterpret_cast<const Chunk<Element>*>(row + k) : Chunk<Element>{};
    weight_ = policy_.input_weight(block.segment);
  }

  [[nodiscard]] TW_DEVICE Chunk<Element> rounded() const {
    float values[kChunkSize];
    fetched_.to(values);
    const float scale = find_block_scale(values, DType::kFloat8E4M3, params_.rounding_block);
    divide(values, scale);
    Chunk<Float8E4M3>::from(values).to(values);
    TW_UNROLL for (float& value : values) value *= scale * weight_;
    return Chunk<Element>::from(values);
  }

  const Params& params_;
  const Tile& tile_;
  const Policy& policy_;
  Chunk<Element> fetched_;
  float weight_;
};

}  // namespace tilewright::cuda::skinny_gemm
