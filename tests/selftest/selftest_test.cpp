// The self-test must pass what is right and fail what is wrong. Its Blackwell form, which no card
// has run, goes through the same cases on a model.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "blackwell_model.h"
#include "selftest/cuda/blackwell/layout.h"
#include "selftest/form.h"
#include "tilewright/tilewright.h"

namespace tilewright::testing {
namespace {

using cuda::selftest::blackwell::Mma;
using cuda::selftest::blackwell::PvLayout;
using stages::Form;
using stages::Inputs;
using stages::Matrix;
using stages::Stage;

/// The cases that fail, of which there must be some to try.
std::vector<std::string> failures(const Form& form) {
  const std::vector<SelfTestResult> results = stages::check(form);
  EXPECT_FALSE(results.empty());
  std::vector<std::string> names;
  for (const SelfTestResult& result : results) {
    if (!result.passed()) names.push_back(result.stage + " " + result.inputs);
  }
  return names;
}

const std::vector<std::string> kNone;

TEST(SelfTest, EveryCpuFormPasses) {
  const std::vector<Form> forms = stages::cpu_forms();
  ASSERT_EQ(forms.back().name, "cpu.baseline");
  for (const Form& form : forms) EXPECT_EQ(failures(form), kNone) << form.name;
}

TEST(SelfTest, AFormOfAnotherDeviceIsRefused) {
  EXPECT_THROW(selftest(Device::cpu(), "hopper"), InvalidArgument);
  EXPECT_THROW(selftest_forms(Device::cuda(1000)), DeviceError);
}

TEST(SelfTest, OneWrongRowFailsEveryCaseOfItsStageAndNoOther) {
  constexpr int kRow = 37;
  for (const auto& [member, name] : {std::pair{&Form::qk, "QK"}, std::pair{&Form::pv, "PV"},
                                     std::pair{&Form::softmax, "softmax"}}) {
    for (const float factor : {1.011F, NAN, INFINITY}) {
      Form form = stages::cpu_forms().front();
      form.*member = [factor, right = form.*member](const Inputs& inputs, Matrix& result) {
        right(inputs, result);
        for (int column = 0; column < result.columns; ++column) result(kRow, column) *= factor;
      };
      for (const SelfTestResult& result : stages::check(form)) {
        EXPECT_EQ(result.passed(), result.stage != name) << result.inputs << " x " << factor;
      }
    }
  }
}

TEST(SelfTest, AStageThatWritesNothingFails) {
  const std::vector<SelfTestResult> results = stages::check({.pv = [](const Inputs&, Matrix&) {}});
  ASSERT_EQ(results.size(), 10);
  for (const SelfTestResult& result : results) EXPECT_TRUE(std::isnan(result.error));
}

TEST(SelfTest, MisplacedProbabilitiesFailOnlyTheRandomCases) {
  const Stage swapped = [right = stages::cpu_forms().front().pv](Inputs inputs, Matrix& result) {
    std::swap(inputs.left(0, 0), inputs.left(0, 1));
    right(inputs, result);
  };
  const std::vector<std::string> failed = failures({.pv = swapped});
  EXPECT_FALSE(failed.empty());
  for (const std::string& name : failed) EXPECT_NE(name.find("random P"), std::string::npos);
}

TEST(SelfTest, ADeviceErrorNamesItsCase) {
  try {
    stages::check({.qk = [](const Inputs&, Matrix&) { throw DeviceError("lost"); }});
    FAIL() << "nothing was thrown";
  } catch (const DeviceError& error) {
    EXPECT_STREQ(error.what(), "QK (bfloat16, head dim 64): lost");
  }
}

using Change = std::function<void(Mma&)>;

/// The kernel's steps, with each of its products changed on the way to the model.
template <int Dim>
void model_pv(const Inputs& inputs, Matrix& result, const Change& change) {
  using Layout = PvLayout<Dim>;
  constexpr std::uint32_t kP = 1024;
  constexpr std::uint32_t kV = kP + Layout::PTile::kBytes;
  BlackwellModel model;
  for (int column = 0; column < stages::kKeys; column += cuda::kPanelColumns) {
    model.load_box(kP + Layout::PTile::offset(0, column), inputs.left, column, inputs.dtype);
  }
  for (int column = 0; column < Dim; column += cuda::kPanelColumns) {
    model.load_box(kV + Layout::VTile::offset(0, column), inputs.right, column, inputs.dtype);
  }
  const std::uint32_t base = model.allocate(Layout::kTensorColumns);
  Layout::for_each_mma(kP, kV, base, inputs.dtype == DType::kFloat16, [&](Mma mma) {
    change(mma);
    model.multiply(mma.result, mma.left, mma.right, mma.instruction, mma.add);
  });
  for (int thread = 0; thread < Layout::kThreads; ++thread) {
    Layout::for_each_read(thread, base, [&](std::uint32_t from, int to) {
      for (int i = 0; i < Layout::kReadColumns; ++i) {
        result.values.at(to + i) = model.read(thread, from, i);
      }
    });
  }
}

Form modelled(const Change& change) {
  return {.pv = [change](const Inputs& inputs, Matrix& result) {
    if (result.columns == 64) model_pv<64>(inputs, result, change);
    if (result.columns == 128) model_pv<128>(inputs, result, change);
    if (result.columns == 256) model_pv<256>(inputs, result, change);
    if (result.columns == 512) model_pv<512>(inputs, result, change);
  }};
}

bool is_caught(const Change& change) {
  try {
    return !failures(modelled(change)).empty();
  } catch (const ModelFault&) {
    return true;
  }
}

TEST(Blackwell, TheLayoutGivesTheRightProductOnTheModel) {
  const std::vector<SelfTestResult> results = stages::check(modelled([](Mma&) {}));
  ASSERT_EQ(results.size(), 10);
  for (const SelfTestResult& result : results) EXPECT_LT(result.error, 1e-5) << result.inputs;
}

TEST(Blackwell, TheModelCatchesAnyWrongBitOfAnInstruction) {
  for (int bit = 0; bit < 32; ++bit) {
    EXPECT_TRUE(is_caught([bit](Mma& mma) { mma.instruction ^= 1U << bit; })) << bit;
  }
}

TEST(Blackwell, TheModelCatchesAWrongFieldOfAnOperand) {
  // The lowest bit of each: start, leading offset, stride, constant, base offset, mode and swizzle.
  for (const int bit : {0, 16, 32, 46, 49, 52, 61}) {
    const std::uint64_t flip = std::uint64_t{1} << bit;
    EXPECT_TRUE(is_caught([flip](Mma& mma) { mma.right ^= flip; })) << bit;
    // A swizzled K-major operand has no use for its leading offset.
    EXPECT_EQ(is_caught([flip](Mma& mma) { mma.left ^= flip; }), bit != 16) << bit;
  }
}

TEST(Blackwell, TheModelCatchesAWrongUseOfTensorMemory) {
  EXPECT_TRUE(is_caught([](Mma& mma) { mma.add = true; }));
  EXPECT_TRUE(is_caught([](Mma& mma) { mma.add = false; }));
  EXPECT_TRUE(is_caught([](Mma& mma) { mma.result = 0; }));
  EXPECT_TRUE(is_caught([](Mma& mma) { mma.result += 1 << 16; }));
}

}  // namespace
}  // namespace tilewright::testing
