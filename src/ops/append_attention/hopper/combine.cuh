// Combines the partial results of all a cluster's warps, with no second launch. Each CTA owns a
// slice of the dims. Warps store their results straight into the owners' shared memory.
#pragma once

#include "cuda/ptx/dsmem.cuh"
#include "ops/append_attention/hopper/warp_attention.cuh"

namespace tilewright::cuda::decode {

struct Inbox {
  Denominator denominators[kMaxSplits * kMaxWarps][kPackedHeads];
  ptx::Mbarrier filled;
};

/// `outputs` has room for [partial, head, dim of the slice].
template <class Element, int Dim>
class Combine {
 public:
  TW_DEVICE Combine(const Params& params, const Pack& pack, Inbox& inbox, float* outputs)
      : params_(params), pack_(pack), inbox_(inbox), outputs_(outputs) {}

  /// For one thread, before the cluster's first sync.
  TW_DEVICE void open() const {
    const int bytes = (pack_.heads * slice() * 4) + static_cast<int>(sizeof(inbox_.denominators[0]));
    inbox_.filled.init(1);
    inbox_.filled.arrive_expecting(params_.partials() * bytes);
    ptx::fence_mbarrier_init();
  }

  TW_DEVICE void send(const PartialResult<Dim>& result) const {
    const int partial = pack_.partial;
    const int first_head = fragment_column(lane_index(), 0);
    TW_UNROLL for (int run = 0; run < Dim / 64; ++run) {
      const int dim = (64 * run) + (lane_index() / 4 * kChunkSize);
      const ptx::RemoteBuffer owner(outputs_, inbox_.filled, (dim << params_.split_shift) / Dim);
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        const int head = i / 2;
        const float(*pairs)[4] = result.output[run] + (i % 2 * 2);
        if (first_head + head >= pack_.heads) continue;
        owner.store(start_of(partial, first_head + head) + (dim & (slice() - 1)) + (i % 2 * 4),
                    float4{pairs[0][head], pairs[0][2 + head], pairs[1][head], pairs[1][2 + head]});
      }
    }
    if (lane_index() / 4 >= params_.splits()) return;
    const auto& [first, second] = result.denominators;
    ptx::RemoteBuffer(&inbox_.denominators[0][0].peak, inbox_.filled, lane_index() / 4)
        .store(2 * ((partial * kPackedHeads) + first_head),
               float4{first.peak, first.sum, second.peak, second.sum});
  }

  /// A warp takes a head, and a lane four dims of some of the partial results.
  TW_DEVICE void finish(const Query& query) const {
    inbox_.filled.wait(0);
    const int shift = min(__ffs(slice() / 4) - 1, 5);  // Of the lanes that share a partial result.
    TW_NO_UNROLL for (int head = pack_.warp; head < pack_.heads; head += params_.warps()) {
      float peak = -INFINITY;
      TW_UNROLL for (int i = 0; i < kMaxSplits * kMaxWarps; i += 32) {
        const int partial = min(i + lane_index(), params_.partials() - 1);
        peak = fmaxf(peak, inbox_.denominators[partial][head].peak);
      }
      TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
      }
      TW_NO_UNROLL for (int dim = 4 * (lane_index() & ((1 << shift) - 1)); dim < slice();
                        dim += 4 * 32) {
        float sums[5] = {};  // Four dims, and the denominator.
        _Pragma("unroll 4") for (int partial = lane_index() >> shift; partial < params_.partials();
                                 partial += 32 >> shift) {
          const Denominator own = inbox_.denominators[partial][head];
          const auto four = *reinterpret_cast<const float4*>(outputs_ + start_of(partial, head) + dim);
          const float terms[5] = {four.x, four.y, four.z, four.w, own.sum};
          const float weight = exp_below(own.peak, peak);
          TW_UNROLL for (int i = 0; i < 5; ++i) sums[i] = fmaf(weight, terms[i], sums[i]);
        }
        TW_NO_UNROLL for (int distance = 1 << shift; distance < 32; distance *= 2) {
          TW_UNROLL for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
        }
        if (lane_index() >> shift == 0) store(query, head, (split_index() * slice()) + dim, peak, sums);
      }
    }
  }

 private:
  [[nodiscard]] TW_DEVICE int slice() const { return Dim >> params_.split_shift; }
  [[nodiscard]] TW_DEVICE int start_of(int partial, int head) const {
    return ((partial * pack_.heads) + head) * slice();
  }

  TW_DEVICE void store(const Query& query, int in_pack, int dim, float peak,
                       const float (&sums)[5]) const {
    const AttentionProblem& problem = params_.attention;
    const int head = pack_.first_head + in_pack;
    RowTotal total = RowTotal::of({.peak = peak, .sum = sums[4]});
    if (problem.sinks.data != nullptr && query.kind != Query::kPadding) {
      total.add_sink(load_float(problem.sinks, problem.sinks.offset(0, head)));
    }
    const Rows& out = params_.out;
    uint4* row = static_cast<uint4*>(out.data) + ((head * out.head) + (pack_.token * out.row));
    reinterpret_cast<uint2*>(row)[static_cast<unsigned>(dim) / 4] = {
        pack<Element>(sums[0] * total.factor, sums[1] * total.factor),
        pack<Element>(sums[2] * total.factor, sums[3] * total.factor)};
    if (problem.lse.data != nullptr && dim == 0) {
      static_cast<float*>(problem.lse.data)[problem.lse.offset(0, head, pack_.token)] =
          isnan(sums[4]) ? NAN : total.lse;
    }
  }

  const Params& params_;
  const Pack& pack_;
  Inbox& inbox_;
  float* outputs_;
};

}  // namespace tilewright::cuda::decode
