// The decode kernel as an operator of paged attention.
#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "ops/attention/hopper/decode/attend.cuh"
#include "ops/attention/hopper/decode/launch.h"

namespace tilewright::cuda::decode {
namespace {

/// Copies the queries as they are.
template <class Element, int Dim>
struct PlainTokens {
  static constexpr bool kAppends = false;

  const Params& params;
  const Pack& pack;

  TW_DEVICE void prefetch() const {}

  TW_DEVICE bool prepare(const Query& /*query*/, Queries<Element, Dim>& queries) const {
    constexpr unsigned kChunks = Dim / kChunkSize;
    const Rows& q = params.q;
    TW_NO_UNROLL for (unsigned i = threadIdx.x; i < pack.heads * kChunks; i += blockDim.x) {
      const unsigned row = ((pack.first_head + (i / kChunks)) * q.head) + (pack.token * q.row);
      queries[i / kChunks][i % kChunks] =
          static_cast<const Chunk<Element>*>(q.data)[row + (i % kChunks)];
    }
    __syncthreads();
    return false;
  }
};

template <class Element, int Dim>
__global__ void __maxnreg__(registers_for(Dim))
    decode_kernel(const __grid_constant__ Params params) {
  const Pack pack(params);
  attend<Element, Dim>(params, pack, PlainTokens<Element, Dim>{params, pack});
}

template <class Element, int Dim>
struct Kernels {
  static constexpr void (*kKernel)(Params) = decode_kernel<Element, Dim>;
};

/// An operator supports a layout at any number of rows. So this one passes a call with more tokens
/// than the kernel takes to a planned kernel, which a plain call would choose itself.
class DecodeOperator final : public Operator<AttentionProblem> {
 public:
  explicit DecodeOperator(const OperatorList<AttentionProblem>& planned) : Operator(description()) {
    for (const auto& each : planned) planned_.push_back(each.get());
  }

  [[nodiscard]] std::string_view refusal(const AttentionProblem& problem,
                                         const Target& target) const override {
    const std::string_view reason = decode::refusal(problem, target);
    if (reason.empty()) return {};
    AttentionProblem one_token = problem;
    one_token.q_rows = 1;
    const bool passes_on =
        decode::refusal(one_token, target).empty() && stand_in(problem, target) != nullptr;
    return passes_on ? "" : reason;
  }

  [[nodiscard]] double cost(const AttentionProblem& problem, const Target& target) const override {
    const Operator* other = stand_in(problem, target);
    return other != nullptr ? other->cost(problem, target) + 1
                            : decode::cost(problem, target, /*bytes_per_microsecond=*/2.85e6);
  }

  [[nodiscard]] std::size_t workspace_size(const AttentionProblem& problem,
                                           const Target& target) const override {
    const Operator* other = stand_in(problem, target);
    return other != nullptr ? other->workspace_size(problem, target) : 0;
  }

  void run(const AttentionProblem& problem, const Launch& launch) const override {
    if (const Operator* other = stand_in(problem, launch.target))
      return other->run(problem, launch);
    const Params params = make_params(problem, launch.target);
    launch_kernel(instance_for<Kernels>(problem.q.dtype, problem.dim), shape_of(params), launch,
                  params);
  }

 private:
  /// Null if the kernel takes the problem itself, or if no other does.
  [[nodiscard]] const Operator* stand_in(const AttentionProblem& problem,
                                         const Target& target) const {
    if (decode::refusal(problem, target).empty()) return nullptr;
    const Operator* best = nullptr;
    for (const Operator* each : planned_) {
      if (!each->refusal(problem, target).empty()) continue;
      if (best == nullptr || each->cost(problem, target) < best->cost(problem, target)) best = each;
    }
    return best;
  }

  std::vector<const Operator*> planned_;
};

}  // namespace

void add_operator(OperatorList<AttentionProblem>& list) {
  list.push_back(std::make_unique<DecodeOperator>(list));
}

}  // namespace tilewright::cuda::decode
