// Runs the host side of a Blackwell operator against a driver that only takes notes, and prints
// them as lines of JSON: each tensor map, and then the launch with the bytes of its parameter. So
// the verifier sees what a card would be given, and no test restates a plan or a tensor map.
//
// usage: record_launch CALL OPERATOR NAME=VALUE...
//
// The names are the call's, and `processors`, `shared_memory` and `parameter_bytes`. A tensor is
// "address type rank sizes... strides...", and a type or an activation is its number.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "dispatch/dispatch.h"
#include "ops/attention/op.h"
#include "ops/gemm/op.h"
#include "selftest/cuda/kernels.h"

namespace tilewright::testing {
namespace {

std::map<std::string, std::string>& settings() {
  static std::map<std::string, std::string> by_name;
  return by_name;
}

std::map<const void*, std::string>& kernel_names() {
  static std::map<const void*, std::string> by_stub;
  return by_stub;
}

int number(const std::string& name) { return std::stoi(settings().at(name)); }

// The driver

template <class Number>
std::string listed(const Number* values, std::size_t count) {
  std::string text;
  for (const Number value : std::span(values, count)) {
    text.append(text.empty() ? "" : ",").append(std::to_string(value));
  }
  return "[" + text + "]";
}

/// A map's bytes are its name, by which the reader finds it in the parameter.
CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                CUtensorMapFloatOOBfill fill) {
  static int count = 0;
  const std::string name = "tensor map " + std::to_string(count++) + ".";
  *map = {};
  name.copy(reinterpret_cast<char*>(map), sizeof(*map));
  std::cout << R"({"map":")" << name << R"(","address":)"
            << reinterpret_cast<std::uintptr_t>(address) << R"(,"type":)" << type << R"(,"sizes":)"
            << listed(sizes, rank) << R"(,"strides":)" << listed(strides, rank - 1) << R"(,"box":)"
            << listed(box, rank) << R"(,"steps":)" << listed(steps, rank) << R"(,"interleave":)"
            << interleave << R"(,"swizzle":)" << swizzle << R"(,"fill":)" << fill << "}\n";
  return CUDA_SUCCESS;
}

CUresult launch(const CUlaunchConfig* config, CUfunction function, void** parameters,
                void** /*extra*/) {
  unsigned cluster = 1;
  for (const CUlaunchAttribute& each : std::span(config->attrs, config->numAttrs)) {
    if (each.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = each.value.clusterDim.x;
  }
  std::cout << R"({"kernel":")" << kernel_names().at(function) << R"(","grid":)" << config->gridDimX
            << R"(,"threads":)" << config->blockDimX << R"(,"cluster":)" << cluster
            << R"(,"shared_bytes":)" << config->sharedMemBytes << R"(,"parameter":)"
            << listed(static_cast<const std::uint8_t*>(*parameters), number("parameter_bytes"))
            << "}\n";
  return CUDA_SUCCESS;
}

CUresult current_device(CUdevice* device) {
  *device = 0;
  return CUDA_SUCCESS;
}

// The call

void read(std::istream& text, TensorView& tensor) {
  std::uintptr_t address = 0;
  int dtype = 0;
  text >> address >> dtype >> tensor.rank;
  tensor.data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  tensor.dtype = static_cast<DType>(dtype);
  tensor.device = Device::cuda();
  for (int axis = 0; axis < tensor.rank; ++axis) text >> tensor.shape.at(axis);
  for (int axis = 0; axis < tensor.rank; ++axis) text >> tensor.strides.at(axis);
}

void read(std::istream& text, Window& window) { text >> window.left >> window.right; }

template <class Field>
void read(std::istream& text, Field& field) {
  if constexpr (requires { field.emplace(); }) {
    read(text, field.emplace());
  } else if constexpr (requires { std::tuple_size<Field>::value; }) {  // Weights, plain or packed.
    read(text, std::get<0>(field));
  } else if constexpr (std::is_enum_v<Field>) {
    int value = 0;
    text >> value;
    field = static_cast<Field>(value);
  } else if constexpr (std::is_arithmetic_v<Field>) {
    text >> field;
  } else {
    throw std::invalid_argument("an argument of this kind cannot be given");
  }
}

template <class Field>
void read_if_given(const std::string& name, Field& field) {
  if (!settings().contains(name)) return;
  std::istringstream text(settings().at(name));
  read(text, field);
}

template <class Arguments>
void run_operator(const std::string& name, const Launch& launch) {
  Arguments arguments;
  Op<Arguments>::fields(arguments, [](auto /*role*/, const char* key, auto&& field, auto&&...) {
    read_if_given(key, field);
  });
  const auto problem = validate(arguments);
  const Setting setting{.device = Device::cuda(), .target = launch.target, .backend = name};
  Candidates(problem, setting).best().run(problem, launch);
}

void run_stage(const std::string& stage, const Launch& launch) {
  namespace kernels = cuda::selftest;
  TensorView left, right, out;
  read_if_given("left", left);
  read_if_given("right", right);
  read_if_given("out", out);
  const std::map<std::string, decltype(&kernels::blackwell_qk)> stages{
      {"qk", kernels::blackwell_qk},
      {"softmax", kernels::blackwell_softmax},
      {"pv", kernels::blackwell_pv}};
  kernels::launch_stage(stages.at(stage)(right.dtype, static_cast<int>(right.shape[1])), left,
                        right, out, /*starts_hidden=*/false, launch);
}

void run(const std::vector<std::string>& words) {
  for (const std::string& word : std::span(words).subspan(2)) {
    settings()[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const std::map<std::string, decltype(&run_stage)> calls{
      {"gemm", run_operator<GemmArguments>},
      {"grouped_gemm", run_operator<GroupedGemmArguments>},
      {"attention", run_operator<AttentionArguments>},
      {"selftest", run_stage}};
  calls.at(words.at(0))(words.at(1), {.target = {.sm = 100,
                                                 .processors = number("processors"),
                                                 .shared_memory = number("shared_memory")}});
}

}  // namespace
}  // namespace tilewright::testing

// The linker sends the library's calls of the CUDA runtime here: see cmake/Verification.cmake.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void __wrap___cudaRegisterFunction(void** /*module*/, const char* stub, const char* name) {
  tilewright::testing::kernel_names()[stub] = name;
}

cudaError_t __wrap_cudaGetKernel(const void** handle, const void* stub) {
  *handle = stub;
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes() { return cudaSuccess; }
cudaError_t __wrap_cudaKernelSetAttributeForDevice() { return cudaSuccess; }

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  namespace driver = tilewright::testing;
  const std::map<std::string, void*> functions{
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(driver::encode)},
      {"cuLaunchKernelEx", reinterpret_cast<void*>(driver::launch)},
      {"cuCtxGetDevice", reinterpret_cast<void*>(driver::current_device)}};
  *function = functions.at(name);
  return cudaSuccess;
}
}
// NOLINTEND(bugprone-reserved-identifier)

int main(int count, char** words) {
  try {
    tilewright::testing::run({words + 1, words + count});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
