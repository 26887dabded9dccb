// A model of the parts of sm_100a that our kernels use. It follows the PTX manual's sections on
// tcgen05, named in quotes below, and shares no code with the kernels or their verifier.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "core/floats.h"
#include "selftest/form.h"

namespace tilewright::testing {

/// Something that the manual forbids, or that the model leaves out.
struct ModelFault : std::logic_error {
  using std::logic_error::logic_error;
};

class BlackwellModel {
 public:
  static std::uint16_t encode(float value, DType dtype) {
    return dtype == DType::kFloat16 ? host::Float16(value).bits : host::BFloat16(value).bits;
  }

  /// A TMA copy of all the rows and 64 columns, under the 128-byte swizzle.
  void load_box(std::uint32_t to, const stages::Matrix& matrix, int first_column, DType dtype) {
    require(to % 128 == 0, "a box is not aligned");
    for (int row = 0; row < matrix.rows; ++row) {
      for (int column = 0; column < 64; ++column) {
        const bool exists = first_column + column < matrix.columns;
        shared(to + (128 * row) + (2 * column)) =
            exists ? encode(matrix(row, first_column + column), dtype) : 0;
      }
    }
  }

  /// "Tensor Memory Allocation". It takes the last columns, so that a forgotten base shows.
  std::uint32_t allocate(unsigned columns) {
    require(std::has_single_bit(columns) && columns >= 32 && columns <= kColumns,
            "an allocation is not a power of two from 32 to 512");
    return first_column_ = kColumns - columns;
  }

  /// tcgen05.mma.cta_group::1.kind::f16, by the table "Instruction descriptor". `a` is a
  /// descriptor of 64 bits, or an address in tensor memory.
  template <class A>
  void multiply(std::uint32_t d, A a, std::uint64_t b, std::uint32_t instruction, bool add) {
    const auto field = [instruction](int first, int last) {
      return bits(instruction, first, last);
    };
    require(field(0, 3) == 0 && field(13, 14) == 0 && field(30, 31) == 0,
            "sparsity, saturation, negation and shifts are not modelled");
    require(field(6, 6) == 0 && field(23, 23) == 0 && field(29, 29) == 0, "a reserved bit is set");
    require(field(4, 5) == 1, "the result is not fp32");
    require(field(7, 9) <= 1 && field(7, 9) == field(10, 12), "the types are not of kind::f16");
    const unsigned n = field(17, 22) << 3;
    const unsigned m = field(24, 28) << 4;
    require(m == kLanes && n >= 16 && n <= 256 && n % 16 == 0, "the shape is not 128 x 16i");

    const bool is_half = field(7, 9) == 0;
    const stages::Matrix left = operand(a, m, /*k_major=*/field(15, 15) == 0, is_half);
    const stages::Matrix right = operand(b, n, /*k_major=*/field(16, 16) == 0, is_half);
    for (int row = 0; row < left.rows; ++row) {  // "Layout D": with M = 128, a row is a lane.
      for (int column = 0; column < right.rows; ++column) {
        std::uint32_t& word = cell(d, row, column);
        float sum = add ? std::bit_cast<float>(word) : 0;
        for (int k = 0; k < kDepth; ++k) sum += left(row, k) * right(column, k);
        word = std::bit_cast<std::uint32_t>(sum);
      }
    }
  }

  /// One register of tcgen05.ld.16x256b, by "Matrix fragments for shape 16x256b".
  float read(int thread, std::uint32_t address, int index) {
    require_own_lanes(thread, address);
    return std::bit_cast<float>(cell(address, (thread % 32 / 4) + (index / 2 % 2 * 8),
                                     (index / 4 * 8) + (thread % 4 * 2) + (index % 2)));
  }

  /// One register of tcgen05.st.16x128b, by "Matrix fragments for shape 16x128b".
  void write(int thread, std::uint32_t address, int index, std::uint32_t word) {
    require_own_lanes(thread, address);
    cell(address, (thread % 32 / 4) + (index % 2 * 8), (index / 2 * 4) + (thread % 4)) = word;
  }

 private:
  static constexpr unsigned kLanes = 128;
  static constexpr unsigned kColumns = 512;
  static constexpr int kDepth = 16;

  static void require(bool condition, const char* fault) {
    if (!condition) throw ModelFault(fault);
  }

  /// "Access restrictions"
  static void require_own_lanes(int thread, std::uint32_t address) {
    const unsigned lane = bits(address, 16, 31);
    require(static_cast<int>(lane / 32) == thread / 32 % 4 && lane % 16 == 0,
            "a warp names another's lanes");
  }

  static float decode(std::uint16_t word, bool is_half) {
    return is_half ? static_cast<float>(std::bit_cast<host::Float16>(word))
                   : static_cast<float>(std::bit_cast<host::BFloat16>(word));
  }

  static unsigned bits(std::uint64_t word, int first, int last) {
    return static_cast<unsigned>((word >> first) & ((std::uint64_t{2} << (last - first)) - 1));
  }

  /// Swizzle<3, 4, 3>: bits 7 to 9 of an address flip its bits 4 to 6.
  std::uint16_t& shared(std::uint32_t address) {
    require(address / 2 < shared_.size(), "an address is outside shared memory");
    return shared_[(address ^ (bits(address, 7, 9) << 4)) / 2];
  }

  /// "Tensor Memory Addressing": the lane is in the upper 16 bits, and the column in the lower.
  std::uint32_t& cell(std::uint32_t address, int down, int across) {
    const unsigned lane = bits(address, 16, 31) + down;
    const unsigned column = bits(address, 0, 15) + across;
    require(lane < kLanes && column >= first_column_ && column < kColumns,
            "a cell is outside the allocation");
    return tensor_[(lane * kColumns) + column];
  }

  /// [M, K] values, by "Packing formats of elements in Tensor and Shared memory".
  stages::Matrix operand(std::uint32_t address, unsigned extent, bool k_major, bool is_half) {
    require(k_major, "an operand in tensor memory cannot be transposed");
    stages::Matrix matrix(static_cast<int>(extent), kDepth);
    for (int i = 0; i < matrix.rows; ++i) {
      for (int k = 0; k < kDepth; ++k) {
        matrix(i, k) = decode(cell(address, i, k / 2) >> (k % 2 * 16), is_half);
      }
    }
    return matrix;
  }

  /// [M or N, K] values, by "Shared memory descriptor" and "Canonical Layouts".
  stages::Matrix operand(std::uint64_t descriptor, unsigned extent, bool k_major, bool is_half) {
    const auto field = [descriptor](int first, int last) { return bits(descriptor, first, last); };
    require(field(14, 15) == 0 && field(30, 31) == 0, "a reserved bit is set");
    require(field(46, 48) == 1 && field(53, 60) == 0, "a fixed field is wrong");
    require(field(49, 52) == 0, "base offsets and absolute strides are not modelled");
    require(field(61, 63) == 2, "only the 128-byte swizzle is modelled");
    const unsigned start = field(0, 13) << 4;
    const unsigned leading = field(16, 29) << 4;
    const unsigned stride = field(32, 45) << 4;
    require(bits(start, 7, 9) == 0, "a pattern off a 1024-byte boundary needs a base offset");

    constexpr unsigned kT = 16;  // The manual's T elements, in bytes.
    stages::Matrix matrix(static_cast<int>(extent), kDepth);
    for (int i = 0; i < matrix.rows; ++i) {
      for (int k = 0; k < kDepth; ++k) {
        // K-major is ((8,m),(T,2k)):((8T,SBO),(1,T)).
        // MN-major is ((T,8,m),(8,k)):((1,T,LBO),(8T,SBO)).
        const unsigned offset =
            k_major ? (i % 8 * 8 * kT) + (i / 8 * stride) + (k % 8 * 2) + (k / 8 * kT)
                    : (i % 8 * 2) + (i / 8 % 8 * kT) + (i / 64 * leading) + (k % 8 * 8 * kT) +
                          (k / 8 * stride);
        matrix(i, k) = decode(shared(start + offset), is_half);
      }
    }
    return matrix;
  }

  // Both memories start as NaN.
  std::vector<std::uint16_t> shared_ = std::vector<std::uint16_t>(228 * 1024 / 2, 0x7FFF);
  std::vector<std::uint32_t> tensor_ = std::vector<std::uint32_t>(kLanes * kColumns, 0x7FFF7FFF);
  unsigned first_column_ = kColumns;
};

}  // namespace tilewright::testing
