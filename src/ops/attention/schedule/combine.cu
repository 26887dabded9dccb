// The combine kernel of split-KV: it sums the partial results of each row whose keys were split
// among workers. A warp takes a slice of a row, four columns to a lane. The order of the sums is
// fixed, so the bits are the same on every run.
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"
#include "cuda/tile/flag.cuh"
#include "cuda/tile/float8.cuh"
#include "ops/attention/schedule/combine.h"
#include "ops/attention/softmax.cuh"

namespace tilewright::cuda::schedule {
namespace {

constexpr int kWarps = 8;
constexpr int kLeastCtas = 16;
constexpr int kCtasPerSm = 4;
constexpr int kBatch = 4;  ///< KV splits that a lane loads at once.
constexpr int kNarrowSlice = 32;
constexpr int kWideSlice = 128;

/// Four columns of a row, over one or more of its KV splits.
struct Partial {
  Denominator denominator{.peak = -INFINITY, .sum = 0.0F};
  float4 values{};
};

TW_DEVICE float4 scaled(float4 x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

/// Reduces a value over the lanes that hold the same columns of different splits.
template <int ColumnLanes, class Reduce>
TW_DEVICE float across_splits(float x, Reduce reduce) {
  TW_UNROLL for (int mask = ColumnLanes; mask < 32; mask *= 2) {
    x = reduce(x, __shfl_xor_sync(kAllLanes, x, mask));
  }
  return x;
}

/// The request that a split row belongs to, by a 32-way search of the plan.
TW_DEVICE int find_request(const Job& job, int split_row) {
  int first = 0;
  for (int span = job.problem.batch; span > 1;) {
    span = ceil_div(span, 32);
    const std::int64_t tried = first + (std::int64_t{lane_index()} * span);
    const bool starts_before =
        tried < job.problem.batch && job.plan->requests()[tried].before.split_rows <= split_row;
    first += (__popc(__ballot_sync(kAllLanes, starts_before)) - 1) * span;
  }
  return first;
}

/// Sums four columns of a row over all its splits, and those of its prefix. The values are not yet
/// divided by the sum.
template <int ColumnLanes>
TW_DEVICE Partial sum_splits(const Job& job, PartialRows own, PartialRows shared, int column) {
  constexpr int kSplitLanes = 32 / ColumnLanes;
  const int splits = own.count + shared.count;
  Partial total;
  auto& [peak, sum] = total.denominator;
  float4& values = total.values;
  TW_NO_UNROLL for (int first = 0; first < splits; first += kBatch * kSplitLanes) {
    Partial loaded[kBatch];
    TW_UNROLL for (int i = 0; i < kBatch; ++i) {
      const int split = first + (i * kSplitLanes) + (lane_index() / ColumnLanes);
      const std::int64_t at = split < own.count ? own.at(split) : shared.at(split - own.count);
      if (split < splits && column < job.problem.value_dim) {
        loaded[i] = {job.partials.denominators[at],
                     *reinterpret_cast<const float4*>(job.partials.values +
                                                      (at * job.problem.value_dim) + column)};
      }
    }
    float raised = peak;
    TW_UNROLL for (const Partial& each : loaded) raised = fmaxf(raised, each.denominator.peak);
    raised = across_splits<ColumnLanes>(raised, [](float a, float b) { return fmaxf(a, b); });
    const auto weight_of = [&](float own) {
      return own == raised ? 1.0F : ptx::exp2((own - raised) * ptx::kLog2E);
    };
    sum *= weight_of(peak);
    values = scaled(values, weight_of(peak));
    peak = raised;
    TW_UNROLL for (const auto& [denominator, added] : loaded) {
      const float weight = weight_of(denominator.peak) * denominator.sum;
      sum += weight;
      values = {values.x + (weight * added.x), values.y + (weight * added.y),
                values.z + (weight * added.z), values.w + (weight * added.w)};
    }
  }
  const auto add_up = [](float x) {
    return across_splits<ColumnLanes>(x, [](float a, float b) { return a + b; });
  };
  sum = add_up(sum);
  values = {add_up(values.x), add_up(values.y), add_up(values.z), add_up(values.w)};
  return total;
}

TW_DEVICE void store(const Strided& out, std::int64_t offset, float4 x) {
  if (size_of(out.dtype) == 1) {
    static_cast<ushort2*>(out.data)[offset / 4] = {pack_float8(x.x, x.y, out.dtype),
                                                   pack_float8(x.z, x.w, out.dtype)};
  } else {
    static_cast<uint2*>(out.data)[offset / 4] =
        out.dtype == DType::kFloat16 ? uint2{pack<Half>(x.x, x.y), pack<Half>(x.z, x.w)}
                                     : uint2{pack<BFloat16>(x.x, x.y), pack<BFloat16>(x.z, x.w)};
  }
}

template <int Slice>
TW_DEVICE void combine_rows(const Job& job) {
  constexpr int kColumnLanes = Slice / 4;
  const AttentionProblem& problem = job.problem;
  const auto warps = static_cast<int>(gridDim.x * kWarps);
  const int rows = job.plan->counts.split_rows;
  // Looking a row up takes longer than summing a slice, so many rows are cut into fewer parts.
  const int parts = clamp(warps / max(rows, 1), 1, ceil_div(problem.value_dim, Slice));

  for (auto task = static_cast<int>((threadIdx.x / 32 * gridDim.x) + blockIdx.x);
       task < rows * parts; task += warps) {
    const int request = find_request(job, task / parts);
    const PlannedRequest planned = job.plan->requests()[request];
    const int row = (task / parts) - planned.before.split_rows;
    const int group_rows = job.tiling.rows_of(planned.request);
    const int in_group = row % group_rows;
    const int group = row / group_rows;
    const int head = (group * job.tiling.pack.value()) + (in_group % job.tiling.pack);
    const int query = planned.request.q_start + (in_group / job.tiling.pack);
    const PartialRows own = PartialRows::of(job.tiling, planned, group, in_group);
    const PartialRows shared =
        planned.partner < 0 ? PartialRows{}
                            : PartialRows::of(job.tiling, job.plan->requests()[planned.partner],
                                              planned.request, group, in_group);

    ptx::pdl_wait();
    TW_NO_UNROLL for (int first = task % parts * Slice; first < problem.value_dim;
                      first += parts * Slice) {
      const int column = first + (lane_index() % kColumnLanes * 4);
      const Partial combined = sum_splits<kColumnLanes>(job, own, shared, column);
      RowTotal total = RowTotal::of(combined.denominator);
      if (problem.sinks.data != nullptr) {
        total.add_sink(load_float(problem.sinks, problem.sinks.offset(0, head)));
      }
      if (lane_index() >= kColumnLanes || column >= problem.value_dim) continue;
      store(problem.out, problem.out.offset(request, head, query, column),
            scaled(combined.values, total.factor));
      if (problem.lse.data != nullptr && column == 0) {
        static_cast<float*>(problem.lse.data)[problem.lse.offset(request, head, query)] = total.lse;
      }
    }
  }
}

__global__ void __launch_bounds__(32 * kWarps, kCtasPerSm)
    combine_splits_kernel(const __grid_constant__ Job job) {
  ptx::pdl_launch_dependents();
  // The attention kernel opens the tile counter once the plan is complete. Acquiring that flag
  // makes the plan visible, so under PDL rows can be looked up while that kernel still runs.
  const Flag planned(job.plan->tile_counter.open, job.token);
  if (threadIdx.x == 0 && !planned.is_raised()) ptx::pdl_wait();
  __syncthreads();
  // With warps to spare, narrow slices let each read four splits at once. That makes the order of
  // the sums depend on the batch.
  const int narrow_tasks =
      job.plan->counts.split_rows * ceil_div(job.problem.value_dim, kNarrowSlice);
  if (narrow_tasks <= static_cast<int>(gridDim.x * kWarps) && !job.problem.batch_invariant) {
    combine_rows<kNarrowSlice>(job);
  } else {
    combine_rows<kWideSlice>(job);
  }
  // The next kernel waits only for this one, so this one must outlast the attention kernel.
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    ptx::pdl_wait();
    planned.lower();
  }
}

}  // namespace

void combine_splits(const Job& job, const Launch& launch) {
  // No more CTAs than are needed: the next kernel can start only on an SM that has none.
  const AttentionProblem& problem = job.problem;
  const std::int64_t requests = problem.layout == KvLayout::kDense ? problem.batch : 1;
  const std::int64_t most_rows =
      min<std::int64_t>(requests * problem.q_rows * problem.heads, job.partials.rows / 2);
  const auto tasks = [&](int slice) { return most_rows * ceil_div(problem.value_dim, slice); };
  // Few rows in many splits are quickest in narrow slices, spread over the SMs.
  const bool has_many_splits = job.workers / job.tiling.groups / problem.batch > kBatch;
  const std::int64_t processors = launch.target.processors;
  const std::int64_t spread = has_many_splits ? min(tasks(kNarrowSlice), processors) : kLeastCtas;
  const std::int64_t ctas =
      min(max(ceil_div<std::int64_t>(tasks(kWideSlice), kWarps), spread), kCtasPerSm * processors);
  launch_kernel(combine_splits_kernel, {.grid = dim3(ctas), .threads = 32 * kWarps, .pdl = true},
                launch, job);
}

}  // namespace tilewright::cuda::schedule
