// What tilewright/info.h says of a device, for one that need not be here.
#pragma once

#include <string>

#include "core/operator.h"
#include "tilewright/info.h"

namespace tilewright {

DeviceInfo describe_device(Device device, const std::string& name, const Target& target);

}  // namespace tilewright
