#include "ops/rope/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void rope(const RopeArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.q.device, context);
}

}  // namespace tilewright
