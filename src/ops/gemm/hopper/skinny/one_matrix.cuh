// The Policy of a dense or grouped GEMM, which has nothing to choose.
#pragma once

#include "ops/gemm/hopper/skinny/kernel.cuh"

namespace tilewright::cuda::skinny_gemm {

class OneMatrix {
 public:
  struct Arguments {};
  static constexpr bool kTakesGroups = true;
  static constexpr bool kMakesChoices = false;

  TW_DEVICE OneMatrix(const Arguments& /*arguments*/, const Tile& tile) : group_(tile.batch) {}

  static TW_DEVICE void choose(int /*threads*/) {}
  static TW_DEVICE void wait_for_choice(int /*threads*/) {}
  static TW_DEVICE int matrix_of_a() { return 0; }
  [[nodiscard]] TW_DEVICE int matrix_of_b(int /*segment*/) const { return group_; }
  [[nodiscard]] TW_DEVICE int guess_matrix_of_b(int /*segment*/) const { return group_; }
  static TW_DEVICE float bias_weight(int /*segment*/) { return 1.0F; }
  static TW_DEVICE float output_weight() { return 1.0F; }

 private:
  int group_;
};

using Kernel = void (*)(ParamsFor<OneMatrix>);

template <class Element, bool Narrow>
Kernel kernel_with(int rows) {
  const int padded = padded_rows(rows, Narrow);
  if constexpr (Narrow) {
    if (padded == 8) return skinny_kernel<Element, 8, Narrow, OneMatrix>;
  }
  if (padded == 16) return skinny_kernel<Element, 16, Narrow, OneMatrix>;
  return padded == 32 ? skinny_kernel<Element, 32, Narrow, OneMatrix>
                      : skinny_kernel<Element, kMaxRows, Narrow, OneMatrix>;
}

// Each is in a file of its own, so that they compile in parallel.
Kernel narrow_float16_kernel(int rows);
Kernel narrow_bfloat16_kernel(int rows);

}  // namespace tilewright::cuda::skinny_gemm
