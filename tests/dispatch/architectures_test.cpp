// Which code serves a card, and what the library then says of that card.
#include "core/architectures.h"

#include <gtest/gtest.h>

#include <map>
#include <string>
#include <vector>

#include "api/info.h"
#include "dispatch/dispatch.h"
#include "ops/gemm/op.h"
#include "tilewright/error.h"

namespace tilewright {
namespace {

using Names = std::vector<std::string>;

TEST(Architectures, AReleaseServesEveryCardAndCompilesOnlyForOtherMajorVersions) {
  const Architectures release{.machine_code = {80, 90, 100, 120}, .ptx = 90};
  const std::map<int, int> code_by_card{{80, 80},   {86, 80},   {89, 80},   {90, 90},
                                        {100, 100}, {101, 0},   {103, 100}, {110, 0},
                                        {120, 120}, {121, 120}, {130, 0}};
  for (const auto& [sm, code] : code_by_card) {
    EXPECT_EQ(release.machine_code_for(sm), code) << sm;
    EXPECT_EQ(release.needs_ptx(sm), code == 0) << sm;
  }
  EXPECT_FALSE(release.serves(75));
}

TEST(Architectures, ABuildForSomeCardsServesNoOthers) {
  const Architectures some{.machine_code = {86, 89, 103}};
  for (const int sm : {80, 90, 100, 120}) EXPECT_FALSE(some.serves(sm)) << sm;
  EXPECT_EQ(some.machine_code_for(89), 89);
  EXPECT_TRUE(missing_code(120).ends_with("TILEWRIGHT_CUDA_ARCHITECTURES=120"));
  EXPECT_TRUE(missing_code(75).ends_with("needs sm_80 or later"));
}

TEST(Architectures, ACardHasOnlyItsOwnGenerationsBackEnd) {
  const auto& gemms = operators_on<GemmProblem>(Device::Kind::kCuda);
  for (const int sm : {75, 80, 89, 90, 100, 103, 120}) {
    Names wanted;
    if (sm == 90 && TILEWRIGHT_WITH_HOPPER) wanted.emplace_back("hopper");
    if (sm == 100 && !gemms.empty() && gemms.front()->info().backend == Backend::kBlackwell) {
      wanted.emplace_back("blackwell");
    }
    if (built_architectures().serves(sm)) wanted.emplace_back("portable");
    const DeviceInfo info = describe_device(Device::cuda(), "card", {.sm = sm});
    EXPECT_EQ(info.backends, wanted) << sm;
    for (const std::string& name : info.never_run) EXPECT_TRUE(name.starts_with(wanted.at(0)));
  }
}

TEST(Architectures, NamingABackEndThatWasLeftOutNamesTheVariable) {
  const OperatorInfo portable{.name = "portable.a", .backend = Backend::kPortable};
  try {
    reject_all({{&portable, ""}}, "hopper.m128n128", Device::cuda());
  } catch (const InvalidArgument& error) {
    EXPECT_EQ(std::string(error.what()).ends_with("TILEWRIGHT_CUDA_ARCHITECTURES=90"),
              !TILEWRIGHT_WITH_HOPPER);
  }
}

}  // namespace
}  // namespace tilewright
