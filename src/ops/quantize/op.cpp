#include "ops/quantize/op.h"

#include "api/dispatch.h"

namespace tilewright {

void quantize(const QuantizeArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.x.device, context);
}

}  // namespace tilewright
