// The inner loops of the CPU back end, as tables of functions for each instruction set.
//
// Only these loops are built with wide instructions. Their code all has internal linkage, and calls
// nothing that is not inlined, so the linker can never hand a wide copy of a shared function to
// code that runs on an older processor.
#pragma once

#include <cstdint>

#include "tilewright/tensor.h"

namespace tilewright::cpu {

/// Vectors across a panel. Three by four accumulators and their operands fill 16 registers.
inline constexpr int kPanelVectors = 3;
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanelRows = kPanelVectors * kMaxLanes;

/// Elements of a caller's tensor.
struct Row {
  void* data;
  DType dtype;
  std::int64_t stride;
  int count;
};

enum class Isa : std::uint8_t { kBaseline, kAvx2, kAvx512 };

/// The loops that every operation uses.
struct Kernels {
  int lanes;

  /// Converts to fp32. A finite fp64 value stays finite, and a bool becomes a bias: 0 or -inf.
  void (*read)(const Row& from, float* to);
  void (*write)(const float* from, const Row& to);
};

/// `Loops` is Kernels, or an operation's own table. Each `simd.cpp` is compiled once for each
/// instruction set, and defines the tables for that set.
template <class Loops, Isa>
struct Compiled {
  static const Loops kLoops;
};

/// What an operation with loops of its own works with.
template <class Loops>
struct KernelsWith : Kernels, Loops {};

}  // namespace tilewright::cpu
