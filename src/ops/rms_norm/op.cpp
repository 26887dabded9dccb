#include "ops/rms_norm/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void rms_norm(const RmsNormArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.x.device, context);
}

}  // namespace tilewright
