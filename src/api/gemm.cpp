// The public products, and rounding to fp8: validate, then dispatch.
#include "tilewright/gemm.h"

#include "api/dispatch.h"
#include "core/validate.h"

namespace tilewright {

void gemm(const GemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void grouped_gemm(const GroupedGemmArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.a.device, context);
}

void quantize(const QuantizeArguments& arguments, const Context& context) {
  dispatch(validate(arguments), arguments.x.device, context);
}

}  // namespace tilewright
