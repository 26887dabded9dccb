// Lets index arithmetic be written once, run in kernels, and be tested without a GPU.
#pragma once

#ifdef __CUDACC__
#define TW_HOST_DEVICE __host__ __device__ __forceinline__
#define TW_DEVICE __device__ __forceinline__
#else
#define TW_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define TW_UNROLL _Pragma("unroll")
#define TW_NO_UNROLL _Pragma("unroll 1")
#else
#define TW_UNROLL
#define TW_NO_UNROLL
#endif

namespace tilewright {

// By value, unlike the standard's: device code cannot bind a reference to a host constant.
template <class T>
TW_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TW_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TW_HOST_DEVICE constexpr T clamp(T value, T lowest, T highest) {
  return min(max(value, lowest), highest);
}

/// For a count that is not negative.
template <class T>
TW_HOST_DEVICE constexpr T ceil_div(T count, T divisor) {
  return (count + divisor - 1) / divisor;
}

template <class T>
TW_HOST_DEVICE constexpr T round_up(T count, T multiple) {
  return ceil_div(count, multiple) * multiple;
}

}  // namespace tilewright
