// What this build of the library holds, and what it can use on this machine.
#pragma once

#include <string>
#include <vector>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

struct BuildInfo {
  std::string version;              ///< Such as "0.1.0".
  std::string compiler;             ///< The host compiler and its version.
  std::string cuda_version;         ///< Such as "13.0". Empty in a build without CUDA.
  std::string cuda_architectures;   ///< Such as "80 90a". Empty in a build without CUDA.
  std::string cpu_instruction_set;  ///< The one in use here: "avx512", "avx2" or "baseline".
};

struct DeviceInfo {
  Device device;
  std::string name;
  int sm = 0;                         ///< Compute capability, such as 90; 0 for the CPU.
  int processors = 0;                 ///< SMs, or CPU threads.
  std::vector<std::string> backends;  ///< What `Context::backend` may name on this device.
};

TILEWRIGHT_API BuildInfo build_info();

/// The CPU, then each GPU that this build can reach.
TILEWRIGHT_API std::vector<DeviceInfo> devices();

}  // namespace tilewright
