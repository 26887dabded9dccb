#include "python/tuning.h"

namespace tilewright::python {

Object tuning() { return record({}); }

}  // namespace tilewright::python
