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
  std::string cuda_architectures;   ///< Of its machine code, such as "80 90 90a". May be empty.
  std::string cpu_instruction_set;  ///< The one in use here: "avx512", "avx2" or "baseline".
  std::string cuda_ptx;             ///< "90" if it also holds PTX for later cards, or else empty.
  std::vector<std::string> never_run;  ///< Operators that have never run on their hardware.
};

struct DeviceInfo {
  Device device;
  std::string name;
  int sm = 0;                         ///< Compute capability, such as 90; 0 for the CPU.
  int processors = 0;                 ///< SMs, or CPU threads.
  std::vector<std::string> backends;  ///< What `Context::backend` may name on this device.
  int machine_code = 0;    ///< The architecture whose code a GPU runs, such as 80 on sm 86; or 0.
  bool needs_ptx = false;  ///< It has none, so the driver compiles each kernel at its first call.
  std::vector<std::string>
      never_run;  ///< Those of `BuildInfo::never_run` that are for this device.
};

TILEWRIGHT_API BuildInfo build_info();

/// The CPU, then each GPU that this build can reach.
TILEWRIGHT_API std::vector<DeviceInfo> devices();

}  // namespace tilewright
