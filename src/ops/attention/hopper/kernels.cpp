// Lists the Hopper attention kernels.
#include "ops/attention/hopper/decode/launch.h"
#include "ops/attention/hopper/operator.h"
#include "ops/attention/op.h"

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AttentionProblem>& list) {
  hopper::add_tma_kernels(list);
  hopper::add_shaped_tma_kernels(list);
  hopper::add_paged_kernels(list);
  hopper::add_paged_float8_kernels(list);
  hopper::add_e4m3_kernels(list);
  hopper::add_wide_kernels(list);
  decode::add_operator(list);
}

}  // namespace tilewright::cuda
