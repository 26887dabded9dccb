#pragma once

#include "python/object.h"

namespace tilewright::python {

/// For each operation's name, a dict of the functions that `Call` in python/tilewright/_calls.py
/// describes.
Object operations();

}  // namespace tilewright::python
