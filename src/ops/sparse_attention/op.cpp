#include "ops/sparse_attention/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void sparse_attention(const SparseAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

}  // namespace tilewright
