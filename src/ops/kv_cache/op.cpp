#include "ops/kv_cache/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void write_kv_cache(const WriteKvCacheArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.k.device, context);
}

}  // namespace tilewright
