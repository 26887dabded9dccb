// Plans a launch on the device, so that one captured graph serves any lengths. One block makes
// three passes over the requests: it sums their work, prices each way to split it, and writes
// the queues. splitting.h has the rules.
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
using hopper::Outcome;
using hopper::Splitting;

constexpr int kThreads = 256;

struct Outcomes {
  Outcome of[Splitting::kCandidates];

  friend TW_DEVICE Outcomes operator+(Outcomes a, const Outcomes& b) {
    TW_UNROLL for (int i = 0; i < Splitting::kCandidates; ++i) a.of[i] = a.of[i] + b.of[i];
    return a;
  }
};

struct Decision {
  float fair_part;
  Splitting splitting;
  bool sane;  ///< Corrupt lengths let requests overlap, and their items outnumber an int.
};

class Planner {
 public:
  explicit TW_DEVICE Planner(const Job& job)
      : job_(job), first_request_(read(thread())), first_demand_(job.tiling, first_request_) {}

  TW_DEVICE void run() {
    __shared__ Uninitialised<Decision> shared;
    Decision& decision = shared.Alias();

    const float blocks = sum<float>([](const Demand& demand) { return demand.blocks; });
    if (thread() == 0) decision.fair_part = blocks / static_cast<float>(job_.workers);
    __syncthreads();

    const Outcomes outcomes = sum<Outcomes>([&](const Demand& demand) {
      Outcomes own;
      TW_UNROLL for (int i = 0; i < Splitting::kCandidates; ++i) {
        own.of[i] = Outcome::of(demand, rule(i, decision.fair_part));
      }
      return own;
    });
    if (thread() == 0) choose(outcomes, decision);
    __syncthreads();

    write_queues(decision);
  }

 private:
  template <class T>
  using Uninitialised = cub::Uninitialized<T>;

  static TW_DEVICE int thread() { return static_cast<int>(threadIdx.x); }

  [[nodiscard]] TW_DEVICE Request read(int index) const {
    return index < job_.problem.batch ? job_.problem.request(index) : Request{};
  }

  /// Only thread 0 gets the result.
  template <class Sum, class Term>
  [[nodiscard]] TW_DEVICE Sum sum(Term term) const {
    using Reduce = cub::BlockReduce<Sum, kThreads>;
    __shared__ typename Reduce::TempStorage storage;
    Sum own = term(first_demand_);
    TW_NO_UNROLL for (int i = thread() + kThreads; i < job_.problem.batch; i += kThreads) {
      own = own + term(Demand(job_.tiling, read(i)));
    }
    return Reduce(storage).Sum(own);
  }

  [[nodiscard]] TW_DEVICE Splitting rule(int index, float fair_part) const {
    return job_.problem.batch_invariant && index > 0
               ? Splitting::invariant(job_.tiling, job_.workers)
               : Splitting::candidate(index, fair_part);
  }

  TW_DEVICE void choose(const Outcomes& outcomes, Decision& decision) const {
    constexpr float kMostItems = kMaxLength;
    decision.sane = outcomes.of[0].items < kMostItems;
    int best = 0;
    float least = job_.problem.batch_invariant
                      ? INFINITY
                      : outcomes.of[0].time(decision.fair_part, job_.workers);
    TW_UNROLL for (int i = 1; i < Splitting::kCandidates; ++i) {
      const Outcome& outcome = outcomes.of[i];
      const float time = outcome.time(decision.fair_part, job_.workers);
      if (time < least && outcome.partial_rows <= job_.partials.rows && outcome.items < kMostItems) {
        best = i;
        least = time;
      }
    }
    decision.splitting = rule(best, decision.fair_part);
  }

  TW_DEVICE void write_queues(const Decision& decision) const {
    using Scan = cub::BlockScan<Counts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    Counts total;
    TW_NO_UNROLL for (int first = 0; first < job_.problem.batch && decision.sane; first += kThreads) {
      const int index = first + thread();
      const Request request = first == 0 ? first_request_ : read(index);
      const Demand demand = first == 0 ? first_demand_ : Demand(job_.tiling, request);
      auto planned = hopper::plan_request(request, demand, decision.splitting, decision.fair_part);
      Counts added;
      if (first > 0) __syncthreads();
      Scan(storage).ExclusiveScan(hopper::counts_of(planned, demand), planned.before, total,
                                  ::cuda::std::plus<>{}, added);
      if (index < job_.problem.batch) job_.plan->requests()[index] = planned;
      total = total + added;
    }
    if (thread() == 0) *job_.plan = {.counts = total};
  }

  const Job& job_;
  const Request first_request_;  ///< Most batches have no more than one for each thread.
  const Demand first_demand_;
};

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ Job job) {
  ptx::admit_successor();
  ptx::wait_for_predecessor();
  Planner(job).run();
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
