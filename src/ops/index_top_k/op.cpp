#include "ops/index_top_k/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void index_top_k(const IndexTopKArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

}  // namespace tilewright
