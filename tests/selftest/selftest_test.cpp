// The self-test must pass what is right and fail what is wrong.
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "selftest/form.h"
#include "tilewright/tilewright.h"

namespace tilewright::testing {
namespace {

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

}  // namespace
}  // namespace tilewright::testing
