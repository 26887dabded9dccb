#include "ops/gemm/cpu/packed.h"

#include <algorithm>
#include <cstring>

#include "core/host_device.h"
#include "cpu/rows.h"

namespace tilewright::cpu {
namespace {

int groups_in(const Packing& packing, int depth) {
  return ceil_div(depth, 1 << packing.group_shift);
}

template <std::size_t kBytes>
void gather(const Row from, const std::int32_t* columns, void* to) {
  for (std::ptrdiff_t i = 0; i < from.count; ++i) {
    std::byte* place = static_cast<std::byte*>(to) + (i * kBytes);
    if (columns[i] < 0) {
      std::memset(place, 0, kBytes);
    } else {
      const std::int64_t offset = columns[i] * from.stride * std::int64_t{kBytes};
      std::memcpy(place, static_cast<const std::byte*>(from.data) + offset, kBytes);
    }
  }
}

}  // namespace

std::size_t PackedReader::scratch_floats(const GemmProblem& problem, int depth) {
  return std::size_t{2} * (depth + (groups_in(problem.packing, depth) * kPackedPanelStride));
}

PackedReader::PackedReader(const GemmProblem& problem, const GemmKernels& kernels, int batch,
                           Range k_block, float* scratch)
    : problem_(problem),
      kernels_(kernels),
      batch_(batch),
      k_block_(k_block),
      depth_(round_up(k_block.size(), kWordCodes * kernels.lanes)),
      groups_(groups_in(problem.packing, depth_)),
      columns_of_a_(reinterpret_cast<std::int32_t*>(scratch)),
      gathered_(scratch + depth_),
      scales_(gathered_ + depth_),
      zeros_(scales_ + (std::ptrdiff_t{groups_} * kPackedPanelStride)) {
  // Every step has the first one's pattern.
  const int step = kWordCodes * kernels.lanes;
  for (int nibble = 0; nibble < kWordCodes; ++nibble) {
    for (int lane = 0; lane < kernels.lanes; ++lane)
      columns_of_a_[(nibble * kernels.lanes) + lane] = k_block.begin + k_of_nibble(lane, nibble);
  }
  for (std::int32_t* next = columns_of_a_ + step; next < columns_of_a_ + depth_; next += step)
    std::transform(next - step, next, next, [step](int k) { return k + step; });

  // Without an order, only the last step, which may be padded, is left to change.
  for (int i = problem.packing.order != nullptr ? 0 : depth_ - step; i < depth_; ++i) {
    const int k = columns_of_a_[i];
    columns_of_a_[i] = k < k_block.end ? problem.packing.column_of_a(batch, k, problem.k) : -1;
  }
}

Slice PackedReader::convert_a(Range rows, float* to, std::int64_t stride) const {
  const Matrix& a = problem_.a;
  for (int row = rows.begin; row < rows.end; ++row) {
    const Row from = row_of(a, a.offset(batch_, row, 0), depth_);
    (a.dtype == DType::kFloat32 ? gather<4> : gather<2>)(from, columns_of_a_, gathered_);
    kernels_.read({.data = gathered_, .dtype = a.dtype, .stride = 1, .count = depth_},
                  to + ((row - rows.begin) * stride));
  }
  return {.data = to, .stride = stride, .rows = rows.size(), .columns = depth_};
}

PackedSlice PackedReader::panel_of(Range columns) const {
  const Packing& packing = problem_.packing;
  const int count = columns.size();
  const int first = k_block_.begin >> packing.group_shift;
  const int stored = groups_in(packing, k_block_.size());
  const auto convert = [&](const void* data, DType dtype, float* to) {
    const Matrix matrix{.data = const_cast<void*>(data), .column = 1, .dtype = dtype};
    for (int group = 0; group < stored; ++group, to += kPackedPanelStride) {
      const std::int64_t offset = packing.offset(batch_, first + group, columns.begin);
      if (columns.begin + (2 * count) <= problem_.columns)
        prefetch(row_of(matrix, offset + count, count));
      kernels_.read(row_of(matrix, offset, count), to);
    }
    std::fill_n(to, (groups_ - stored) * kPackedPanelStride, 0.0F);
  };
  convert(packing.scales, packing.scale_dtype, scales_);
  if (packing.zeros != nullptr) convert(packing.zeros, DType::kUInt8, zeros_);

  const Matrix& b = problem_.b;
  return {.codes = static_cast<const std::uint8_t*>(b.data) +
                   b.offset(batch_, k_block_.begin / 2, columns.begin),
          .stride = b.column,
          .rows = count,
          .bytes = packed_row_bytes(k_block_.size()),
          .scales = scales_,
          .zeros = packing.zeros != nullptr ? zeros_ : nullptr,
          .group_shift = packing.group_shift,
          .format = packing.format};
}

void PackedReader::add_dots(const Slice& a, Range columns, float* widened, float* acc,
                            int stride) const {
  for (int first = columns.begin; first < columns.end; first += kPackedPanel) {
    const PackedSlice panel =
        panel_of({.begin = first, .end = min(columns.end, first + kPackedPanel)});
    float* sums = acc + (first - columns.begin);
    if (a.rows <= kFewPackedRows) {
      kernels_.stream_packed_dots(a, panel, sums, stride);
      continue;
    }
    for (int row = 0; row < panel.rows; row += kDotColumns) {
      const Slice b{.data = widened,
                    .stride = a.stride,
                    .rows = min(kDotColumns, panel.rows - row),
                    .columns = depth_};
      for (int i = 0; i < b.rows; ++i) kernels_.widen(panel, row + i, widened + (i * b.stride));
      kernels_.add_dots(a, b, sums + row, stride);
    }
  }
}

}  // namespace tilewright::cpu
