// Every form of tcgen05 GEMM that the kernels issue, with their own descriptors, on a host model.
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/tcgen05.h"
#include "model.h"

namespace tilewright::testing {
namespace {

namespace tcgen05 = cuda::tcgen05;
using stages::Matrix;

constexpr int kK = 128;
constexpr int kRows = tcgen05::kLanes;

enum class Layout : std::uint8_t { kKMajor, kMnMajor, kTensorMemory };

struct Form {
  Layout a = Layout::kKMajor, b = Layout::kKMajor;
  int columns = 128;
  DType dtype = DType::kBFloat16;
  int depth = kK;
};

/// One instruction's operands, on their way to the model.
struct Mma {
  std::uint32_t result;
  std::uint64_t a, b;
  std::uint32_t instruction;
  bool add;
};
using Change = std::function<void(Mma&)>;

/// [M or N, K] small whole numbers, so that every sum is exact. They are zeros from `depth` on.
Matrix operand(int rows, int depth, unsigned seed) {
  std::mt19937 random(seed);
  Matrix matrix(rows, kK);
  for (int row = 0; row < rows; ++row) {
    for (int k = 0; k < depth; ++k) matrix(row, k) = static_cast<float>(random() % 9) - 4;
  }
  return matrix;
}

Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix.columns, matrix.rows);
  for (int i = 0; i < result.rows; ++i) {
    for (int j = 0; j < result.columns; ++j) result(i, j) = matrix(j, i);
  }
  return result;
}

/// As a loader fills a SharedTile, a panel at a time.
tcgen05::SharedOperand load(BlackwellModel& model, std::uint32_t address, const Matrix& values,
                            Layout layout, DType dtype) {
  const bool mn_major = layout == Layout::kMnMajor;
  const Matrix tile = mn_major ? transposed(values) : values;
  const int panel_bytes = tile.rows * cuda::kPanelRowBytes;
  for (int panel = 0; panel * cuda::kPanelColumns < tile.columns; ++panel) {
    model.load_box(address + (panel * panel_bytes), tile, panel * cuda::kPanelColumns, dtype);
  }
  return {.address = address, .panel_bytes = panel_bytes, .mn_major = mn_major};
}

/// Calls visit(thread, first row) for each fragment of each thread of two warpgroups.
template <class Visit>
void for_each_fragment(Visit visit) {
  for (int thread = 0; thread < 2 * kRows; ++thread) {
    for (int fragment = 0; fragment < tcgen05::kFragments; ++fragment) {
      visit(thread, tcgen05::fragment_lane(thread, fragment));
    }
  }
}

tcgen05::TensorOperand store(BlackwellModel& model, tcgen05::Address to, const Matrix& values,
                             DType dtype) {
  for_each_fragment([&](int thread, int first_row) {
    cuda::FragmentA<kK> fragment{};
    cuda::Accumulator<kK>().for_each([&](float&, int half, int i) {
      const float value = values(first_row + cuda::fragment_row(thread % 32, half),
                                 cuda::fragment_column(thread % 32, i));
      fragment.at(half, i) |= std::uint32_t{BlackwellModel::encode(value, dtype)} << (i % 2 * 16);
    });
    int index = 0;
    for (const std::uint32_t pair : fragment.pairs) {
      model.write(thread, to.at(first_row, 0).bits, index++, pair);
    }
  });
  return {to};
}

Matrix read(BlackwellModel& model, tcgen05::Address from, int columns) {
  Matrix result(kRows, columns);
  for_each_fragment([&](int thread, int first_row) {
    for (int column = 0; column < columns; column += 16) {
      cuda::Accumulator<16> part{};
      int index = 0;
      for (float& value : part.values) {
        value = model.read(thread, from.at(first_row, column).bits, index++);
      }
      part.for_each([&](float value, int half, int i) {
        result(first_row + cuda::fragment_row(thread % 32, half),
               column + cuda::fragment_column(thread % 32, i)) = value;
      });
    }
  });
  return result;
}

std::uint64_t bits_of(std::uint64_t descriptor) { return descriptor; }
std::uint32_t bits_of(tcgen05::Address address) { return address.bits; }

/// Whether the model takes the form's instructions, so changed, and gives the product.
bool is_right(const Form& form, const Change& change = [](Mma&) {}) {
  const Matrix a = operand(kRows, form.depth, 1);
  const Matrix b = operand(form.columns, form.depth, 2);
  BlackwellModel model;
  const tcgen05::Address result{model.allocate(form.columns <= 128 ? 256 : 512)};
  const auto multiply = [&]<class A>(A left) {
    const tcgen05::Gemm<A> gemm{.result = result,
                                .a = left,
                                .b = load(model, 65 * 1024, b, form.b, form.dtype),
                                .columns = form.columns,
                                .is_half = form.dtype == DType::kFloat16,
                                .depth = form.depth};
    gemm.template for_each_mma<kK>([&](tcgen05::Address d, auto from_a, auto... rest) {
      Mma mma{d.bits, bits_of(from_a), rest...};
      change(mma);
      model.multiply(mma.result, static_cast<decltype(bits_of(from_a))>(mma.a), mma.b,
                     mma.instruction, mma.add);
    });
  };
  try {
    if (form.a == Layout::kTensorMemory) {
      multiply(store(model, result.at(0, form.columns), a, form.dtype));
    } else {
      multiply(load(model, 1024, a, form.a, form.dtype));
    }
  } catch (const ModelFault&) {
    return false;
  }
  Matrix expected(kRows, form.columns);
  for (int i = 0; i < kRows * form.columns; ++i) {
    for (int k = 0; k < kK; ++k) {
      expected.values[i] += a(i / form.columns, k) * b(i % form.columns, k);
    }
  }
  return read(model, result, form.columns).values == expected.values;
}

std::vector<Form> every_layout() {
  std::vector<Form> forms;
  for (const Layout a : {Layout::kKMajor, Layout::kMnMajor, Layout::kTensorMemory}) {
    for (const Layout b : {Layout::kKMajor, Layout::kMnMajor}) forms.push_back({.a = a, .b = b});
  }
  return forms;
}

TEST(Tcgen05, EveryLayoutTypeAndWidthGivesTheProduct) {
  for (Form form : every_layout()) {
    for (form.columns = 16; form.columns <= 256; form.columns += 48) {
      form.dtype = form.columns % 32 == 0 ? DType::kFloat16 : DType::kBFloat16;
      EXPECT_TRUE(is_right(form)) << int(form.a) << int(form.b) << ' ' << form.columns;
    }
  }
}

TEST(Tcgen05, AShortDepthTakesFewerInstructionsButAlwaysOne) {
  for (const int depth : {0, 1, 16, 17, 120}) {
    int count = 0;
    EXPECT_TRUE(is_right({.columns = 16, .depth = depth}, [&](Mma&) { ++count; })) << depth;
    EXPECT_EQ(count, max(ceil_div(depth, 16), 1));
  }
}

TEST(Tcgen05, TheModelCatchesAnyWrongBitOfAnInstruction) {
  for (const Form& form :
       {Form{.columns = 256},
        Form{.a = Layout::kTensorMemory, .b = Layout::kMnMajor, .columns = 256}}) {
    for (int bit = 0; bit < 32; ++bit) {
      EXPECT_FALSE(is_right(form, [bit](Mma& mma) { mma.instruction ^= 1U << bit; })) << bit;
    }
  }
}

TEST(Tcgen05, TheModelCatchesAWrongFieldOfADescriptor) {
  // The lowest bit of each: start, leading offset, stride, constant, base offset, mode and swizzle.
  for (const int bit : {0, 16, 32, 46, 49, 52, 61}) {
    const std::uint64_t flip = std::uint64_t{1} << bit;
    for (const Layout layout : {Layout::kKMajor, Layout::kMnMajor}) {
      // A swizzled K-major operand has no use for its leading offset.
      const bool matters = bit != 16 || layout == Layout::kMnMajor;
      EXPECT_NE(is_right({.a = layout}, [flip](Mma& mma) { mma.a ^= flip; }), matters) << bit;
      EXPECT_NE(is_right({.b = layout}, [flip](Mma& mma) { mma.b ^= flip; }), matters) << bit;
    }
  }
}

TEST(Tcgen05, TheModelCatchesAWrongUseOfTensorMemory) {
  const Form form{.a = Layout::kTensorMemory};
  EXPECT_FALSE(is_right(form, [](Mma& mma) { mma.add = true; }));
  EXPECT_FALSE(is_right(form, [](Mma& mma) { mma.add = false; }));
  EXPECT_FALSE(is_right(form, [](Mma& mma) { mma.result = 0; }));
  EXPECT_FALSE(is_right(form, [](Mma& mma) { mma.result += 1 << 16; }));
  EXPECT_FALSE(is_right(form, [](Mma& mma) { mma.a += 8; }));
  EXPECT_THROW(BlackwellModel().read(/*thread=*/32, /*address=*/0, 0), ModelFault);
}

}  // namespace
}  // namespace tilewright::testing
