// Plans a launch from the lengths on the device, so that one captured graph serves any lengths.
//
// There are two passes over the requests, a thread to each: one sums their work, and one splits and
// queues them. Every CTA can make the whole plan in its registers, which is 2 us quicker than
// waiting for a kernel that does it once. Only CTA 0 stores it.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/damage.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/schedule/job.h"
#include "ops/attention/schedule/prefix_search.cuh"
#include "ops/attention/schedule/split_kv.h"

namespace tilewright::cuda::schedule {

class Planner {
 public:
  static constexpr int kThreads = kPlannerThreads;

  /// Shared memory for the scans: one sum for each warp.
  struct Scratch {
    Workload workloads[kThreads / 32];
    Counts counts[kThreads / 32];
    bool by_one_cta;  ///< CTA 0 has planned for all, and no other has a first tile.
  };

  /// The plan's totals, and this thread's request in the last round of kThreads.
  struct Result {
    Counts counts;
    PlannedRequest planned;
    int request_index;
  };

  TW_DEVICE Planner(const Job& job, Scratch& scratch)
      : job_(job), scratch_(scratch), entries_(job.problem.batch) {}

  /// Makes run() leave out the requests whose lengths cannot be right.
  TW_DEVICE void find_faults() {
    const AttentionProblem& problem = job_.problem;
    bool found = false;
    TW_NO_UNROLL for (auto i = static_cast<int>(threadIdx.x); i < problem.batch; i += kThreads) {
      found |= !problem.is_as_stored(i, problem.request(i));
    }
    faults_.exist = ptx::named_sync_any(kPlannerBarrier, kThreads, found);
    if (faults_.exist) faults_.damage = warp_find_damage(problem);
  }

  /// After find_faults(): whether find_prefixes() is worth its time.
  [[nodiscard]] TW_DEVICE bool expects_prefixes() const {
    const PrefixSearch search(job_);
    bool found = false;
    TW_NO_UNROLL for (int first = 0; first < job_.problem.batch; first += kThreads) {
      const int index = first + static_cast<int>(threadIdx.x);
      const int mark = search.mark_of(index);
      found |= search.looks_promising(mark, read(index).request);
    }
    return ptx::named_sync_any(kPlannerBarrier, kThreads, found) && !faults_.exist;
  }

  /// For one CTA alone. Makes run() plan the shared prefixes apart from their requests.
  TW_DEVICE void find_prefixes(PrefixSearch::Scratch& scratch) {
    entries_ = PrefixSearch(job_).run(scratch);
  }
  [[nodiscard]] TW_DEVICE bool has_prefixes() const { return entries_ > job_.problem.batch; }
  TW_DEVICE void drop_prefixes() { entries_ = job_.problem.batch; }

  /// Makes the plan. The first kThreads threads of a CTA call it together. It writes to the
  /// workspace only if there are more entries than that.
  ///
  /// A `Guess` takes the lengths to be right, and the requests to be no more than that and to share
  /// nothing. It is straight code, whereas each jump would wait for the instruction cache.
  template <bool Guess>
  TW_DEVICE Result run() {
    Result result{.request_index = static_cast<int>(threadIdx.x)};
    Entry entry = Guess ? read_unchecked(result.request_index) : read(result.request_index);
    Demand demand(job_.tiling, entry);

    Workload own = demand.workload;
    TW_NO_UNROLL for (int i = result.request_index + kThreads; !Guess && i < entries_;
                      i += kThreads) {
      own = own + Demand(job_.tiling, read(i)).workload;
    }
    Workload workload;
    scan(own, scratch_.workloads, workload);
    const SplitRule rule = choose_split_rule(job_.tiling, workload, job_.workers, job_.partials,
                                             job_.problem.batch_invariant);

    TW_NO_UNROLL for (int left = entries_;; left -= kThreads) {
      PlannedRequest& planned = result.planned;
      planned = plan_request(entry, demand, rule, workload, job_.workers);
      planned.before = scan(counts_of(planned, demand), scratch_.counts, result.counts);
      if (Guess || left <= kThreads) break;
      job_.plan->requests()[result.request_index] = planned;
      entry = read(result.request_index += kThreads);
      demand = Demand(job_.tiling, entry);
      sync_planner();
    }

    // Only unchecked lengths, or many prefixes, ask for more than the host has allowed for.
    if (result.counts.total() >= Counts::kFull || result.counts.partial_rows > job_.partials.rows) {
      result.counts = {};
    }
    return result;
  }

  /// Whether any request's lengths have changed since run(), or are wrong and need find_faults(),
  /// or whether prefixes are to be expected.
  template <bool CanShare>
  [[nodiscard]] TW_DEVICE bool is_outdated(const Result& result) const {
    const int index = result.request_index;
    const Request& request = result.planned.request;
    const PrefixSearch search(job_);
    bool outdated = false;
    if (index - lane_index() < job_.problem.batch) {
      // These loads queue behind the prefetched keys, so they must all go out together.
      const int mark = CanShare ? search.mark_of(index) : 0;
      outdated = index < job_.problem.batch && !job_.problem.is_as_stored(index, request);
      outdated |= CanShare && search.looks_promising(mark, request);
    }
    return ptx::named_sync_any(kPlannerBarrier, kThreads, outdated);
  }

  /// Completes the plan in the workspace.
  TW_DEVICE void store(const Result& result) const {
    if (result.request_index < entries_) {
      job_.plan->requests()[result.request_index] = result.planned;
    }
    if (threadIdx.x == 0) {
      job_.plan->counts = result.counts;
      job_.plan->entries = entries_;
      job_.plan->faults = faults_;
    }
    sync_planner();
  }

 private:
  [[nodiscard]] TW_DEVICE Entry read_unchecked(int index) const {
    return {.request = index < job_.problem.batch ? job_.problem.request(index) : Request{}};
  }

  [[nodiscard]] TW_DEVICE Entry read(int index) const {
    const AttentionProblem& problem = job_.problem;
    if (index >= entries_) return {};
    if (has_prefixes()) [[unlikely]] {
      const PlannedRequest& found = job_.plan->requests()[index];
      return {.request = found.request, .partner = found.partner, .is_prefix = found.is_prefix};
    }
    if (faults_.exist) [[unlikely]] {
      if (problem.is_poisoned(index + 1, faults_.damage)) return {};
    }
    return {.request = problem.request(index)};
  }

  /// A prefix sum: adds every thread's term to `total`, and returns the sum before this thread's.
  template <class Sum, int Warps>
  TW_DEVICE Sum scan(const Sum& term, Sum (&warp_sums)[Warps], Sum& total) const {
    const auto add = [](const Sum& a, const Sum& b) { return a + b; };
    const auto warp = static_cast<int>(threadIdx.x / 32);
    typename cub::WarpScan<Sum>::TempStorage unused;  // A whole warp scans by shuffles.
    Sum inclusive;
    Sum before;
    cub::WarpScan<Sum>(unused).Scan(term, inclusive, before, add);
    if (lane_index() == 0) before = {};
    if (lane_index() == 31) warp_sums[warp] = inclusive;
    sync_planner();
    TW_NO_UNROLL for (int i = 0; i < Warps && 32 * i < entries_; ++i) {
      if (i == warp) before = before + total;
      total = total + warp_sums[i];
    }
    return before;
  }

  const Job& job_;
  Scratch& scratch_;
  int entries_;
  Faults faults_;
};

}  // namespace tilewright::cuda::schedule
