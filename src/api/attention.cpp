// The public attention calls: validate, then dispatch.
#include "tilewright/attention.h"

#include "api/dispatch.h"
#include "core/validate.h"

namespace tilewright {

void attention(const AttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

void varlen_attention(const VarlenAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

void paged_attention(const PagedAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

void write_kv_cache(const WriteKvCacheArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.k.device, context);
}

void merge_attention(const MergeAttentionArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.out_a.device, context);
}

}  // namespace tilewright
