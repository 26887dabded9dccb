// Lists the Hopper attention kernels.
#include "ops/attention/hopper/operator.h"
#include "ops/attention/op.h"

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AttentionProblem>& list) {
  hopper::add_tma_kernels(list);
  hopper::add_shaped_tma_kernels(list);
  hopper::add_paged_kernels(list);
  hopper::add_paged_float8_kernels(list);
  hopper::add_wide_kernels(list);
}

}  // namespace tilewright::cuda
