// The Blackwell attention kernels. Smaller head dims are padded with zeros on their way in.
#include "ops/attention/blackwell/kernel.cuh"
#include "ops/attention/hopper/operator.h"
#include "ops/attention/op.h"

namespace tilewright::cuda {
namespace blackwell {

template <int Dim>
void add(OperatorList<AttentionProblem>& list) {
  constexpr Config C = config_for(Dim);
  static_assert(sizeof(Storage<C>) <= 227 * 1024, "more shared memory than a B200 has");
  hopper::add_operator(list, {.config = C,
                              .teraflops = 700,  // Not measured. Alike, so the least padding wins.
                              .shared_bytes = sizeof(Storage<C>),
                              .for_half = attention_kernel<Dim, Half>,
                              .for_bfloat16 = attention_kernel<Dim, BFloat16>});
}

}  // namespace blackwell

void add_blackwell_operators(OperatorList<AttentionProblem>& list) {
  blackwell::add<64>(list);
  blackwell::add<128>(list);
}

}  // namespace tilewright::cuda
