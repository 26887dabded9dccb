// The decode kernel as an operator of paged attention.
#include <memory>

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

class DecodeOperator final : public Operator<AttentionProblem> {
 public:
  DecodeOperator() : Operator(description()) {}

  [[nodiscard]] std::string_view refusal(const AttentionProblem& problem,
                                         const Target& target) const override {
    return decode::refusal(problem, target);
  }

  [[nodiscard]] double cost(const AttentionProblem& problem, const Target& target) const override {
    return decode::cost(problem, target);
  }

  void run(const AttentionProblem& problem, const Launch& launch) const override {
    const Params params = make_params(problem, launch.target);
    launch_kernel(instance_for<Kernels>(problem.q.dtype, problem.dim), shape_of(params), launch,
                  params);
  }
};

}  // namespace

void add_operator(OperatorList<AttentionProblem>& list) {
  list.push_back(std::make_unique<DecodeOperator>());
}

}  // namespace tilewright::cuda::decode
