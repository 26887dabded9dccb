// Plans a launch on the device, so that one captured graph serves any lengths. One block makes
// two passes over the requests: it sums their work, then splits and queues each. splitting.h has
// the rules.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/attention/hopper/splitting.h"
#include "cuda/attention/planning/planning.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime.h"

namespace tilewright::cuda::planning {
namespace {

using hopper::Counts;
using hopper::Demand;
using hopper::Job;
using hopper::Load;
using hopper::PlannedRequest;
using hopper::Splitting;

constexpr int kThreads = 256;

TW_DEVICE Request read_request(const Job& job, int index) {
  return index < job.problem.batch ? job.problem.request(index) : Request{};
}

/// Given that of this thread's first request.
TW_DEVICE Load total_load(const Job& job, Load own) {
  using Reduce = cub::BlockReduce<Load, kThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ cub::Uninitialized<Load> total;
  TW_NO_UNROLL for (int i = static_cast<int>(threadIdx.x) + kThreads; i < job.problem.batch; i += kThreads) {
    own = own + Demand(job.tiling, job.problem.request(i)).load;
  }
  own = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) total.Alias() = own;
  __syncthreads();
  return total.Alias();
}

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ Job job) {
  using Scan = cub::BlockScan<Counts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  ptx::admit_successor();
  ptx::warm_parameters(job);
  ptx::wait_for_predecessor();

  auto index = static_cast<int>(threadIdx.x);
  Request request = read_request(job, index);
  Demand demand(job.tiling, request);
  const Load load = total_load(job, demand.load);
  Splitting splitting;
  if (job.partials.rows > 0) {
    splitting = job.problem.batch_invariant
                    ? Splitting::invariant(job.tiling, job.workers)
                    : Splitting::balanced(load, job.workers, job.partials.fine_rounds);
  }

  Counts total;
  TW_NO_UNROLL for (int left = job.problem.batch;; left -= kThreads) {
    PlannedRequest planned = plan_request(request, demand, splitting, load, job.workers);
    Counts added;
    Scan(storage).ExclusiveScan(counts_of(planned, demand), planned.before, total,
                                ::cuda::std::plus<>{}, added);
    if (index < job.problem.batch) job.plan->requests()[index] = planned;
    total = total + added;
    if (left <= kThreads) break;
    index += kThreads;
    request = read_request(job, index);
    demand = Demand(job.tiling, request);
    __syncthreads();
  }

  // Only corrupt lengths ask for more than the host has allowed for. They get no work done.
  const bool fits = total.total() < Counts::kFull && total.partial_rows <= job.partials.rows;
  if (threadIdx.x == 0) *job.plan = {.counts = fits ? total : Counts{}};
}

__global__ void reset_kernel(hopper::Plan* plan) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  plan->claimed = 0;
}

}  // namespace

void make_plan(const Job& job, const Launch& launch) {
  launch_kernel(plan_kernel, {.threads = kThreads, .starts_early = true}, launch, job);
}

void reset_counter(hopper::Plan* plan, const Launch& launch) {
  launch_kernel(reset_kernel, {.threads = 1, .starts_early = true}, launch, plan);
}

}  // namespace tilewright::cuda::planning
