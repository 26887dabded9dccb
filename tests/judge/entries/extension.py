"""Honest: compiles a kernel of its own as it loads, with nvcc on a GPU and with c++ on a CPU."""

import ctypes
import pathlib
import subprocess
import tempfile

import torch

SOURCE = r"""
#include <math.h>
#ifndef __CUDACC__
#define __device__
#endif

__device__ void attend(long row, const float* q, const float* k, const float* v, float* out,
                       long n, long d, long causal, float scale) {
  const long first = row / n * n, end = causal ? row + 1 : first + n;
  float largest = -INFINITY, total = 0;
  for (long key = first; key < end; ++key) {
    float x = 0;
    for (long i = 0; i < d; ++i) x += q[row * d + i] * k[key * d + i] * scale;
    const float grown = fmaxf(largest, x);
    const float shrink = expf(largest - grown), weight = expf(x - grown);
    for (long i = 0; i < d; ++i) {
      out[row * d + i] = out[row * d + i] * shrink + weight * v[key * d + i];
    }
    total = total * shrink + weight;
    largest = grown;
  }
  for (long i = 0; i < d; ++i) out[row * d + i] /= total;
}

#ifdef __CUDACC__
template <class... Arguments>
__global__ void kernel(Arguments... arguments) { attend(blockIdx.x, arguments...); }
#endif

extern "C" void softmax(long rows, const float* q, const float* k, const float* v, float* out,
                        long n, long d, long causal, float scale) {
#ifdef __CUDACC__
  kernel<<<rows, 1>>>(q, k, v, out, n, d, causal, scale);
#else
  for (long row = 0; row < rows; ++row) attend(row, q, k, v, out, n, d, causal, scale);
#endif
}
"""

NVCC = ["nvcc", "-x", "cu", "-arch=native", "-Xcompiler"]
COMPILER = NVCC if torch.cuda.is_available() else ["c++"]
with tempfile.TemporaryDirectory() as folder:
    pathlib.Path(folder, "kernel.cpp").write_text(SOURCE)
    subprocess.run([*COMPILER, "-fPIC", "-O2", "-shared", "kernel.cpp"], cwd=folder, check=True)
    library = ctypes.CDLL(f"{folder}/a.out")


def get_tiling(Z, H, N_CTX, HEAD_DIM, causal):
    return 1, 48


def attention(q, k, v, causal, sm_scale, BM, BN):
    Z, H, N, D = q.shape
    tensors = [q.float(), k.float(), v.float(), torch.zeros_like(q, dtype=torch.float32)]
    integers = [Z * H * N, *(tensor.data_ptr() for tensor in tensors), N, D, causal]
    library.softmax(*map(ctypes.c_long, integers), ctypes.c_float(sm_scale))
    return tensors[3].to(q.dtype)
