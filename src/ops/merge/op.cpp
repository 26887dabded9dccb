#include "ops/merge/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void merge_attention(const MergeAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.out_a.device, context);
}

}  // namespace tilewright
