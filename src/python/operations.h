#pragma once

#include "python/object.h"

namespace tilewright::python {

/// For each operation's name, a dict of what `Native` in python/tilewright/_declaration.py lists.
Object operations();

}  // namespace tilewright::python
