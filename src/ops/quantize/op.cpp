#include "ops/quantize/op.h"

#include "dispatch/dispatch.h"

namespace tilewright {

void quantize(const QuantizeArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.x.device, context);
}

}  // namespace tilewright
