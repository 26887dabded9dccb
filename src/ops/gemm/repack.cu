// The kernels behind repack(), which move vectors of 16 bytes. One follows the rows; the other
// serves a source whose columns are contiguous, and transposes squares of it in shared memory.
#include <cstdint>

#include "cuda/pdl.cuh"
#include "ops/gemm/repack.h"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 256;
/// Along a square's side, so that it reads and writes full cache lines.
constexpr int kSquareVectors = 8;

template <class Bits>
constexpr int kVector = sizeof(uint4) / sizeof(Bits);

struct RepackParams {
  Matrix from, to;
  int batch, rows, columns;
};

/// A vector from value(0), value(1) and so on.
template <class Bits, class Value>
TW_DEVICE uint4 assemble(Value value) {
  constexpr int kPerWord = kVector<Bits> / 4;
  std::uint32_t words[4] = {};
  TW_UNROLL for (int i = 0; i < kVector<Bits>; ++i) {
    words[i / kPerWord] |= std::uint32_t{value(i)} << (i % kPerWord * (32 / kPerWord));
  }
  return {words[0], words[1], words[2], words[3]};
}

/// The vector that starts at value `first` of a run of `length`. It reads nothing outside the run.
template <class Bits>
TW_DEVICE uint4 load_vector(const Bits* run, std::int64_t stride, int first, int length) {
  const Bits* from = run + (first * stride);
  const int count = length - first;
  const auto skew = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(from) % sizeof(uint4));
  if (stride == 1 && skew == 0 && count >= kVector<Bits>) {
    return *reinterpret_cast<const uint4*>(from);
  }
  if (stride == 1 && first > 0 && count >= kVector<Bits> * 5 / 4) {  // Five words cover it.
    const auto* words = reinterpret_cast<const std::uint32_t*>(from - (skew % 4 / sizeof(Bits)));
    const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], skew % 4 * 8); };
    return {word(0), word(1), word(2), word(3)};
  }
  return assemble<Bits>([&](int i) { return i < count ? from[i * stride] : Bits{}; });
}

template <class Bits>
TW_DEVICE Bits* address(const Matrix& matrix, std::int64_t batch, std::int64_t row, int column) {
  return static_cast<Bits*>(matrix.data) + matrix.offset(batch, row, column);
}

template <class Bits>
TW_DEVICE void store_vector(const Matrix& to, std::int64_t batch, std::int64_t row, int column,
                            uint4 vector) {
  *reinterpret_cast<uint4*>(address<Bits>(to, batch, row, 0) + column) = vector;
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    copy_kernel(const __grid_constant__ RepackParams params) {
  const int vectors = ceil_div(params.columns, kVector<Bits>);
  const std::int64_t index = (std::int64_t{blockIdx.x} * kThreads) + threadIdx.x;
  const int column = static_cast<int>(index % vectors) * kVector<Bits>;
  const std::int64_t row = index / vectors % params.rows;
  const std::int64_t batch = index / vectors / params.rows;
  pdl_prologue();
  if (batch >= params.batch) return;
  const Bits* run = address<Bits>(params.from, batch, row, 0);
  store_vector<Bits>(params.to, batch, row, column,
                     load_vector(run, params.from.column, column, params.columns));
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const __grid_constant__ RepackParams params) {
  constexpr int kValues = kVector<Bits>;
  constexpr int kSide = kSquareVectors * kValues;
  constexpr int kPassRows = kThreads / kSquareVectors;
  // By column. Vector v of column c lies in place v ^ (c / kValues), against bank conflicts.
  __shared__ uint4 square[kSide][kSquareVectors];

  const unsigned down = ceil_div(params.rows, kSide);
  const unsigned across = ceil_div(params.columns, kSide);
  const int first_row = static_cast<int>(blockIdx.x % down) * kSide;
  const int first_column = static_cast<int>(blockIdx.x / down % across) * kSide;
  const unsigned batch = blockIdx.x / down / across;
  const int vector = static_cast<int>(threadIdx.x % kSquareVectors);
  const int own_row = static_cast<int>(threadIdx.x / kSquareVectors);
  pdl_prologue();

  TW_UNROLL for (int pass = 0; pass < kSide / kPassRows; ++pass) {
    const int c = own_row + (pass * kPassRows);
    square[c][vector ^ (c / kValues)] = load_vector(
        address<Bits>(params.from, batch, 0, first_column + c), 1, first_row + (vector * kValues),
        first_column + c < params.columns ? params.rows : 0);
  }
  __syncthreads();
  const int column = first_column + (vector * kValues);
  TW_UNROLL for (int pass = 0; pass < kSide / kPassRows; ++pass) {
    const int r = own_row + (pass * kPassRows);
    if (first_row + r >= params.rows || column >= params.columns) return;
    store_vector<Bits>(params.to, batch, first_row + r, column, assemble<Bits>([&](int i) {
                         const uint4& held = square[(vector * kValues) + i][(r / kValues) ^ vector];
                         return reinterpret_cast<const Bits*>(&held)[r % kValues];
                       }));
  }
}

template <class Bits>
void repack_as(const RepackParams& params, const Launch& launch) {
  const std::int64_t batch = params.batch;
  if (params.from.row == 1 && params.from.column > 1) {
    constexpr int kSide = kSquareVectors * kVector<Bits>;
    const auto squares = batch * ceil_div(params.rows, kSide) * ceil_div(params.columns, kSide);
    launch_with_pdl(transpose_kernel<Bits>, grid_of(squares, kThreads), launch, params);
  } else {
    const auto vectors = batch * params.rows * ceil_div(params.columns, kVector<Bits>);
    launch_with_pdl(copy_kernel<Bits>, grid_of(ceil_div<std::int64_t>(vectors, kThreads), kThreads),
                    launch, params);
  }
}

}  // namespace

void repack(const Matrix& from, const Matrix& to, int batch, int rows, int columns,
            const Launch& launch) {
  if (batch == 0 || rows == 0 || columns == 0) return;
  const RepackParams params{
      .from = from, .to = to, .batch = batch, .rows = rows, .columns = columns};
  switch (size_of(from.dtype)) {
    case 1:
      return repack_as<std::uint8_t>(params, launch);
    case 2:
      return repack_as<std::uint16_t>(params, launch);
    default:
      return repack_as<std::uint32_t>(params, launch);
  }
}

}  // namespace tilewright::cuda
