#include "ops/sparse_cache/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void write_sparse_cache(const WriteSparseCacheArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.kv.device, context);
}

}  // namespace tilewright
