// Targets by name, so that operators can be listed for a device that is not here.
#pragma once

#include <string_view>

#include "api/dispatch.h"

namespace tilewright {

/// `device` holds the tensors. If it is of the kind that is named, or none is, its own properties
/// and tuning apply. Throws InvalidArgument for an unknown name.
Setting setting_for(Device device, const Context& context, std::string_view target);

}  // namespace tilewright
