// Combines the partial results of a cluster's warps, with no second launch: first within each CTA,
// and then across them. For that each CTA owns a slice of the dims, and the others store theirs
// straight into its shared memory. A thread takes four dims of a head.
#pragma once

#include "cuda/ptx/dsmem.cuh"
#include "ops/attention/hopper/decode/warp_attention.cuh"

namespace tilewright::cuda::decode {

template <int Dim>
struct CombineStorage {
  float4 of_splits[kPackedHeads * Dim / 4];  ///< [split, head, dims of the slice]
  Denominator split_denominators[kMaxSplits][kPackedHeads];
  Denominator warp_denominators[kMaxWarps][kPackedHeads];
  ptx::Mbarrier splits_arrived;
};

template <class Element, int Dim>
class Combine {
 public:
  /// `of_warps` has room for [warp, head, partial_pitch(Dim)] floats.
  TW_DEVICE Combine(const Params& params, const Pack& pack, CombineStorage<Dim>& storage,
                    float4* of_warps)
      : params_(params), pack_(pack), storage_(storage), of_warps_(of_warps) {}

  /// For one thread, before the cluster's first sync.
  TW_DEVICE void open() const {
    storage_.splits_arrived.init(1);
    storage_.splits_arrived.arrive_expecting(pack_.heads * 4 * (Dim + (2 * params_.splits())));
    ptx::fence_mbarrier_init();
  }

  TW_DEVICE void run(const PartialResult<Dim>& result, const Query& query) const {
    stage(result);
    __syncthreads();
    TW_NO_UNROLL for (int i = threadIdx.x; i < pack_.heads * kVectors; i += blockDim.x) {
      const int head = i / kVectors;
      const int vector = i % kVectors;
      const Merged merged = merge(&storage_.warp_denominators[0][head], params_.warps(),
                                  of_warps_ + (head * kPitch) + vector, pack_.heads * kPitch);
      params_.splits() == 1 ? store(query, head, vector, merged) : send(head, vector, merged);
    }
    if (params_.splits() == 1) return;

    TW_NO_UNROLL for (int i = threadIdx.x; i < pack_.heads * slice(); i += blockDim.x) {
      const int head = (i << params_.split_shift) / kVectors;
      storage_.splits_arrived.wait(0);
      store(query, head, (split_index() * slice()) + (i & (slice() - 1)),
            merge(&storage_.split_denominators[0][head], params_.splits(), storage_.of_splits + i,
                  kPackedHeads * slice()));
    }
  }

 private:
  static constexpr int kVectors = Dim / 4;
  static constexpr int kPitch = partial_pitch(Dim) / 4;
  static_assert(kMaxSplits == kMaxWarps);

  struct Merged {
    float4 values;
    Denominator denominator;
  };

  [[nodiscard]] TW_DEVICE int slice() const { return kVectors >> params_.split_shift; }

  TW_DEVICE void stage(const PartialResult<Dim>& result) const {
    TW_UNROLL for (int i = 0; i < 2; ++i) {
      const int head = fragment_column(lane_index(), i);
      if (head >= pack_.heads) continue;
      storage_.warp_denominators[pack_.warp][head] = result.denominators[i];
      float4* to =
          of_warps_ + (((pack_.warp * pack_.heads) + head) * kPitch) + (lane_index() / 4 * 2);
      TW_UNROLL for (int half = 0; half < Dim / 32; ++half) {
        const float (*pairs)[4] = result.output[half / 2] + (half % 2 * 2);
        to[(half / 2 * 16) + (half % 2)] = {pairs[0][i], pairs[0][2 + i], pairs[1][i],
                                            pairs[1][2 + i]};
      }
    }
  }

  static TW_DEVICE Merged merge(const Denominator* denominators, int count, const float4* values,
                                int stride) {
    Denominator parts[kMaxWarps];
    Merged merged{.denominator = {.peak = -INFINITY}};
    auto& [peak, sum] = merged.denominator;
    TW_UNROLL for (int i = 0; i < kMaxWarps; ++i) {
      parts[i] = i < count ? denominators[i * kPackedHeads] : Denominator{.peak = -INFINITY};
      peak = fmaxf(peak, parts[i].peak);
    }
    TW_UNROLL for (int i = 0; i < kMaxWarps; ++i) {
      const float weight = exp_below(parts[i].peak, peak);
      const float4 part = i < count ? values[i * stride] : float4{};
      float4& own = merged.values;
      own = {fmaf(weight, part.x, own.x), fmaf(weight, part.y, own.y), fmaf(weight, part.z, own.z),
             fmaf(weight, part.w, own.w)};
      sum = fmaf(weight, parts[i].sum, sum);
    }
    return merged;
  }

  TW_DEVICE void send(int head, int vector, const Merged& merged) const {
    const int owner = (vector << params_.split_shift) / kVectors;
    const int row = (split_index() * kPackedHeads) + head;
    const int in_slice = vector & (slice() - 1);
    ptx::RemoteBuffer(&storage_.of_splits[0].x, storage_.splits_arrived, owner)
        .store(4 * ((row * slice()) + in_slice), merged.values);
    if (in_slice >= 2) return;
    ptx::RemoteBuffer(&storage_.split_denominators[0][0].peak, storage_.splits_arrived, owner)
        .store((2 * row) + in_slice,
               in_slice == 0 ? merged.denominator.peak : merged.denominator.sum);
  }

  TW_DEVICE void store(const Query& query, int in_pack, int vector, const Merged& merged) const {
    const AttentionProblem& problem = params_.attention;
    const int head = pack_.first_head + in_pack;
    RowTotal total = RowTotal::of(merged.denominator);
    if (problem.sinks.data != nullptr && query.kind != Query::kPadding) {
      total.add_sink(load_float(problem.sinks, problem.sinks.offset(0, head)));
    }
    const Rows& out = params_.out;
    const auto [x, y, z, w] = merged.values;
    uint4* row = static_cast<uint4*>(out.data) + ((head * out.head) + (pack_.token * out.row));
    reinterpret_cast<uint2*>(row)[vector] = {pack<Element>(x * total.factor, y * total.factor),
                                             pack<Element>(z * total.factor, w * total.factor)};
    if (problem.lse.data != nullptr && vector == 0) {
      static_cast<float*>(problem.lse.data)[problem.lse.offset(0, head, pack_.token)] =
          isnan(merged.denominator.sum) ? NAN : total.lse;
    }
  }

  const Params& params_;
  const Pack& pack_;
  CombineStorage<Dim>& storage_;
  float4* of_warps_;
};

}  // namespace tilewright::cuda::decode
