// Transposes an MMA fragment without a trip through shared memory.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::ptx {

/// Of an 8x8 matrix of 16-bit values, in which lane i holds pair i % 4 of row i / 4.
TW_DEVICE std::uint32_t transpose(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace tilewright::ptx
