#include "api/operator_lists.h"

#include <limits>
#include <memory>
#include <string_view>

#include "cpu/operators.h"
#include "reference/reference.h"

#if TILEWRIGHT_WITH_CUDA
#include "cuda/attention/operators.h"
#include "cuda/gemm/operators.h"
#endif

namespace tilewright {
namespace {

template <class Problem>
class ReferenceOperator final : public Operator<Problem> {
 public:
  ReferenceOperator()
      : Operator<Problem>({.name = "reference.fp64",
                           .backend = Backend::kReference,
                           .tile_rows = 1,
                           .tile_columns = 1}) {}

  [[nodiscard]] std::string_view refusal(const Problem& /*problem*/,
                                         const Target& /*target*/) const override {
    return {};
  }
  [[nodiscard]] double cost(const Problem& /*problem*/, const Target& /*target*/) const override {
    return std::numeric_limits<double>::max();
  }
  void run(const Problem& problem, const Launch& /*launch*/) const override {
    reference::run(problem);
  }
};

#if TILEWRIGHT_WITH_CUDA
void add_cuda_operators(OperatorList<AttentionProblem>& list) {
  cuda::add_hopper_operators(list);
  cuda::add_portable_operators(list);
}
void add_cuda_operators(OperatorList<GemmProblem>& list) {
  cuda::add_hopper_operators(list);
  cuda::add_portable_operators(list);
}
/// The other operations are bound by memory, and one kernel serves every GPU.
template <class Problem>
void add_cuda_operators(OperatorList<Problem>& list) {
  cuda::add_portable_operators(list);
}
#else
template <class Problem>
void add_cuda_operators(OperatorList<Problem>& /*list*/) {}
#endif

}  // namespace

template <class Problem>
const OperatorList<Problem>& operators_on(Device::Kind kind) {
  if (kind == Device::Kind::kCuda) {
    static const OperatorList<Problem> kCudaOperators = [] {
      OperatorList<Problem> list;
      add_cuda_operators(list);
      return list;
    }();
    return kCudaOperators;
  }
  static const OperatorList<Problem> kCpuOperators = [] {
    OperatorList<Problem> list;
    cpu::add_operators(list);
    list.push_back(std::make_unique<ReferenceOperator<Problem>>());
    return list;
  }();
  return kCpuOperators;
}

template const OperatorList<AttentionProblem>& operators_on(Device::Kind);
template const OperatorList<CacheWriteProblem>& operators_on(Device::Kind);
template const OperatorList<MergeProblem>& operators_on(Device::Kind);
template const OperatorList<GemmProblem>& operators_on(Device::Kind);
template const OperatorList<QuantizeProblem>& operators_on(Device::Kind);
template const OperatorList<GatherProblem>& operators_on(Device::Kind);
template const OperatorList<CombineProblem>& operators_on(Device::Kind);

}  // namespace tilewright
