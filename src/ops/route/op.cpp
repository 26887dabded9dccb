#include "ops/route/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void route(const RouteArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.logits.device, context);
}

}  // namespace tilewright
