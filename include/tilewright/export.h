#pragma once

/// Marks what the shared library exports. Everything else is hidden.
#define TILEWRIGHT_API __attribute__((visibility("default")))
