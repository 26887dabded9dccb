// Takes 16 columns of narrow weights from a stage to a warp's registers, as the A operand of wgmma
// or mma.sync, 32 values of K at a time. A 16-bit copy exists nowhere else.
//
// The four lanes of a quad have the same two columns. So each fetches and converts one in four of
// their scales, and a shuffle shares it out. That costs the same for every size of group.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/load.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/gemm/narrow/codes.cuh"

namespace tilewright::cuda::narrow_gemm {

/// The same value, but ptxas cannot tell, and so keeps it in a register. It would otherwise work
/// out each address anew in every k-block.
TW_DEVICE int kept(int value) { return __shfl_sync(kAllLanes, value, lane_index()); }

/// Where a warp's weights are.
struct Place {
  int first_line = 0;  ///< Of codes, in the stage.
  int first_k = 0;     ///< In the stage's k-block, if warps split that between them.
  int in_table[2];     ///< The thread's two columns, in a row of a table,
  int in_b[2];         ///< and in b. Past its edge they repeat the last.
};

template <class Element, Format kFormat, int BlockK>
class Widener {
 public:
  static constexpr int kChunks = BlockK / kChunkCodes;

  TW_DEVICE Widener(const GemmProblem& problem, const Layout& layout, const Place& place)
      : problem_(problem), layout_(layout), first_k_(place.first_k) {
    const int lane = lane_index();
    codes_ = kept(is_packed(kFormat)
                      ? swizzled(place.first_line + (lane % 16), lane / 16 * 16, kLineBytes)
                      : swizzled(place.first_line + (lane / 4), lane % 4 * 2, kLineBytes));
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const int entry = (group_of(own_k()) * layout.columns) + place.in_table[half];
      if constexpr (is_int4(kFormat)) {
        // With no branch: the word that holds a scale is read, and a 16-bit one moves to its top.
        const bool is_wide = layout.scale_dtype == DType::kFloat32;
        scale_places_[half] = kept(layout.scales_start + (4 * (is_wide ? entry : entry / 2)));
        selectors_[half] = kept(is_wide ? 0x3210 : entry % 2 == 0 ? 0x1044 : 0x3244);
      } else if constexpr (is_packed(kFormat)) {
        scale_places_[half] = kept(layout.scales_start + entry);
      } else {
        const OperandScale& scale = problem.b_scale;
        scale_places_[half] =
            kept(static_cast<int>(scale.address(0, place.in_b[half], 0) - scale.address(0, 0, 0)));
      }
      if (kFormat == Format::kInt4Zeros) zero_places_[half] = kept(layout.zeros_start + entry);
    }
  }

  /// The block scales of 8-bit weights are few, and come straight from memory, a k-block early.
  TW_DEVICE void look_ahead(int matrix, int first_k) {
    if constexpr (!is_packed(kFormat)) {
      const OperandScale& scale = problem_.b_scale;
      if (!scale.varies_with_k()) return;
      const int block = min(first_k + own_k(), problem_.k - 1) >> scale.mn_shift;
      const std::byte* first = scale.address(matrix, 0, block);
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        ahead_[half] = ptx::load_bits_or(first + scale_places_[half], scale.bytes, 0.0F);
      }
    }
  }

  /// Starts on a full stage. Its chunks must then be taken in order.
  TW_DEVICE void read(const std::byte* stage) {
    stage_ = stage;
    if (!is_packed(kFormat) && !problem_.b_scale.varies_with_k()) return;
    TW_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      read_scales(pass, group_of(4 * kScaleK * pass) * layout_.columns);
    }
  }

  /// The weights, each rounded once. NVFP4's are exact, but for their shrinkage().
  [[nodiscard]] TW_DEVICE FragmentA<kChunkCodes> rounded(int chunk) {
    FragmentA<kChunkCodes> b = exact(chunk);
    if constexpr (kFormat != Format::kNvfp4) multiply(b, chunk);
    return b;
  }

  /// The weights over their factor() and any shrinkage(), with no rounding.
  template <int Span = kChunkCodes>
  [[nodiscard]] TW_DEVICE FragmentA<kChunkCodes> exact(int chunk) {
    P offsets{Int4<Element>::kUsualOffsets.bits};
    if constexpr (kFormat == Format::kInt4Zeros) {
      offsets = Span == 4 * kScaleK ? offsets_[chunk / 4] : shared_out(offsets_, chunk);
    }
    if (is_packed(kFormat) && chunk % 2 == 0) {
      ptx::load_matrices(words_, ptx::shared_address(stage_) + (codes_ ^ (16 * chunk)));
    }
    FragmentA<kChunkCodes> b;
    TW_UNROLL for (int i = 0; i < 8; ++i) b.pairs[i] = widen(chunk, i / 2, i % 2, offsets).bits;
    if constexpr (kFormat == Format::kNvfp4) multiply(b, chunk);
    return b;
  }

  /// For the `Span` values of K from this chunk on, which share it.
  template <int Span>
  [[nodiscard]] TW_DEVICE float factor(int chunk, int half) const {
    if constexpr (kFormat == Format::kNvfp4) return 1.0F;
    if constexpr (Span == 4 * kScaleK) return factors_[chunk / 4][half];
    return __shfl_sync(kAllLanes, factors_[chunk / 4][half], chunk % 4, /*width=*/4);
  }

 private:
  using P = Pair<Element>;

  static constexpr int kLineBytes = code_bytes(kFormat, BlockK);
  static constexpr int kScaleK =
      kFormat == Format::kNvfp4 ? 16 : kChunkCodes;  ///< The least group.
  static constexpr int kPasses = ceil_div(BlockK, 4 * kScaleK);

  /// Where the scale that this lane fetches first applies.
  [[nodiscard]] TW_DEVICE int own_k() const {
    return first_k_ + (lane_index() % 4 * kScaleK % BlockK);
  }
  [[nodiscard]] TW_DEVICE int group_of(int k) const {
    return is_int4(kFormat) ? k >> problem_.packing.group_shift : k / kScaleK;
  }

  template <class Bits>
  [[nodiscard]] TW_DEVICE std::uint32_t load(int offset) const {
    return *reinterpret_cast<const Bits*>(stage_ + offset);
  }

  /// Those that lie so many entries past the lane's first.
  TW_DEVICE void read_scales(int pass, int entries) {
    if constexpr (kFormat == Format::kNvfp4) {
      scales_[pass] = widen_bytes<Element, Format::kE4M3>(two_bytes(scale_places_, entries, 8)) *
                      P::constant(E2m1<Element>::kUnit / shrinkage(kFormat, kIsHalf<Element>));
    } else {
      TW_UNROLL for (int half = 0; half < 2; ++half) factors_[pass][half] = scale_at(entries, half);
      scales_[pass] = P::of(factors_[pass][0], factors_[pass][1]);
    }
    if constexpr (kFormat == Format::kInt4Zeros) {
      offsets_[pass] = Int4<Element>::offsets(two_bytes(zero_places_, entries, 16));
    }
  }

  [[nodiscard]] TW_DEVICE std::uint32_t two_bytes(const int (&places)[2], int entries,
                                                  int bits_apart) const {
    return load<std::uint8_t>(places[0] + entries) +
           (load<std::uint8_t>(places[1] + entries) << bits_apart);
  }

  [[nodiscard]] TW_DEVICE float scale_at(int entries, int half) const {
    if constexpr (is_int4(kFormat)) {
      const int bytes = layout_.scale_dtype == DType::kFloat32 ? 4 : 2;
      const std::uint32_t bits = __byte_perm(
          load<std::uint32_t>(scale_places_[half] + (entries * bytes)), 0, selectors_[half]);
      return Int4<Element>::kUnit * (layout_.scale_dtype == DType::kFloat16
                                         ? __high2float(reinterpret_cast<const __half2&>(bits))
                                         : __uint_as_float(bits));
    } else if constexpr (kFormat == Format::kMxfp4) {
      return decode_scale(load<std::uint8_t>(scale_places_[half] + entries), 1);
    } else {
      return decode_scale(__float_as_uint(ahead_[half]), problem_.b_scale.bytes);
    }
  }

  static TW_DEVICE P shared_out(const P (&fetched)[kPasses], int index) {
    return {__shfl_sync(kAllLanes, fetched[index / 4].bits, index % 4, /*width=*/4)};
  }

  /// Values 8 j + 2 t and the next, in lane t of a quad.
  [[nodiscard]] TW_DEVICE P widen(int chunk, int j, int half, P offsets) const {
    if constexpr (is_int4(kFormat)) {
      return Int4<Element>::widen(words_[(chunk % 2 * 2) + half], j, offsets, half);
    } else if constexpr (is_packed(kFormat)) {
      // An e8m0 scale has no range to spare for the unit, as NVFP4's has.
      const P tiny = E2m1<Element>::widen(words_[(chunk % 2 * 2) + half], j);
      return kFormat == Format::kMxfp4 ? tiny * P::constant(E2m1<Element>::kUnit) : tiny;
    } else {  // Bytes are in the order of k, which ldmatrix would not deal out in pairs.
      const int vector = codes_ ^ (16 * ((2 * chunk) + (j / 2)));
      return widen_bytes<Element, kFormat>(
          load<std::uint16_t>(vector + (j % 2 * 8) + (8 * half * kLineBytes)));
    }
  }

  TW_DEVICE void multiply(FragmentA<kChunkCodes>& b, int chunk) const {
    constexpr int kScales = kChunkCodes / kScaleK;
    TW_UNROLL for (int n = 0; n < kScales; ++n) {
      const P scales = shared_out(scales_, (kScales * chunk) + n);
      TW_UNROLL for (int i = 8 * n / kScales; i < 8 * (n + 1) / kScales; ++i) {
        b.pairs[i] = (P{b.pairs[i]} * scales.twice(i % 2)).bits;
      }
    }
  }

  const GemmProblem& problem_;
  const Layout& layout_;
  int first_k_;
  /// Of this lane's first, in a stage. For block scales: from those of b's first column.
  int codes_, scale_places_[2], zero_places_[2];
  int selectors_[2];
  float ahead_[2];

  const std::byte* stage_;
  std::uint32_t words_[4];  ///< Of two chunks.
  float factors_[kPasses][2] = {{1.0F, 1.0F}};
  P scales_[kPasses] = {P::constant(1.0F)}, offsets_[kPasses];
};

}  // namespace tilewright::cuda::narrow_gemm
