#pragma once
#include <cstdlib>
#include <string>
inline int knob(const char* name, int fallback) {
  const char* text = std::getenv((std::string("K_") + name).c_str());
  return text == nullptr ? fallback : std::atoi(text);
}
