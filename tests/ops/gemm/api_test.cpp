// The GEMMs through the public API: answers known by hand, errors, and discovery.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "assertions.h"

namespace tilewright::testing {
namespace {

class Gemms : public ::testing::TestWithParam<const char*> {
 protected:
  template <class Arguments>
  ::testing::AssertionResult gives(const Arguments& arguments, const Values& expected) {
    call(arguments, {.backend = GetParam()});
    return near(arguments.out, expected);
  }

  Tensors t;
};
INSTANTIATE_TEST_SUITE_P(Backends, Gemms, ::testing::Values("cpu", "reference"));

TEST_P(Gemms, EveryTermOfTheEpilogue) {
  const TensorView out = t.of(kFloat32, {2, 2}, {10, -100});
  EXPECT_TRUE(gives(GemmArguments{.a = t.of(kBFloat16, {2, 2}, {1, 2, 3, 4}),
                                  .b = t.of(kBFloat16, {2, 2}, {5, 7, 6, 8}).transposed(0, 1),
                                  .out = out,
                                  .bias = t.of(kFloat16, {2}, {1, 2}),
                                  .c = out,
                                  .alpha = 2,
                                  .beta = 0.5,
                                  .activation = Activation::kRelu},
                    {44, 0, 92, 52}));
}

TEST_P(Gemms, NoKLeavesTheBiasAndABetaOfZeroLeavesCUnread) {
  EXPECT_TRUE(gives(GemmArguments{.a = t.poisoned(kFloat16, {2, 0}),
                                  .b = t.poisoned(kFloat16, {0, 2}),
                                  .out = t.poisoned(kFloat16, {2, 2}),
                                  .bias = t.of(kFloat16, {2, 1}, {3, 4}),
                                  .c = t.poisoned(kFloat16, {2, 2}),
                                  .beta = 0},
                    {3, 3, 4, 4}));
}

TEST_P(Gemms, CIsAddedUnlessBetaIsSet) {
  EXPECT_TRUE(gives(GemmArguments{.a = t.of(kFloat16, {1, 1}, {2}),
                                  .b = t.of(kFloat16, {1, 1}, {3}),
                                  .out = t.poisoned(kFloat16, {1, 1}),
                                  .c = t.of(kFloat16, {1, 1}, {10})},
                    {16}));
}

TEST_P(Gemms, ANormComesBeforeTheProductAndAGateAfterTheBias) {
  // The rows become (2, -3) and (2, 3). Their gates are -1 and 5, and their ups 15 and 9.
  EXPECT_TRUE(gives(GemmArguments{.a = t.of(kBFloat16, {2, 2}, {4, -4, 0.5, 0.5}),
                                  .b = t.of(kBFloat16, {2, 2}, {1, 1, 1, -1}),
                                  .out = t.poisoned(kFloat32, {2, 1}),
                                  .bias = t.of(kFloat32, {2}, {0, 10}),
                                  .activation = Activation::kRelu,
                                  .gated = true,
                                  .norm_weight = t.of(kFloat16, {2}, {1, 2}),
                                  .norm_eps = 0,
                                  .norm_offset = 1},
                    {0, 45}));
}

TEST_P(Gemms, EmptyGroupsAndRowsPastTheLast) {
  EXPECT_TRUE(gives(GroupedGemmArguments{.a = t.of(kFloat16, {4, 1}, {1, 2, 3, kNan}),
                                         .b = t.of(kFloat16, {4, 1, 1}, {kNan, 10, kNan, 100}),
                                         .offsets = t.indices({0, 1, 1, 3}, kInt64),
                                         .out = t.poisoned(kFloat32, {4, 1})},
                    {10, 200, 300, 0}));
}

TEST_P(Gemms, ExpertsAreSummedByWeightAndStrangersAddNothing) {
  // Expert 0 gives 3 * relu(x) * 2x, and expert 1 gives 5 * relu(-x) * x.
  EXPECT_TRUE(gives(MoeArguments{.x = t.of(kFloat32, {3, 1}, {2, -1, 7}),
                                 .w_gate_up = t.of(kFloat32, {2, 2, 1}, {1, 2, -1, 1}),
                                 .w_down = t.of(kFloat32, {2, 1, 1}, {3, 5}),
                                 .expert_ids = t.of(kInt32, {3, 2}, {0, 1, 0, 1, -1, 2}),
                                 .expert_weights = t.of(kFloat32, {3, 2}, {0.5, 2}),
                                 .out = t.poisoned(kFloat32, {3, 1}),
                                 .options = {.activation = Activation::kRelu}},
                    {12, -10, 0}));
}

TEST_P(Gemms, ARoutedLayerNormalisesItsTokensAndAddsThemBack) {
  // The experts are those above. The tokens become 2 and -2, and each takes one expert.
  const TensorView x = t.of(kFloat32, {2, 1}, {8, -0.5});
  EXPECT_TRUE(gives(RoutedMoeArguments{.x = x,
                                       .logits = t.of(kBFloat16, {2, 2}, {1, 0, 0, 1}),
                                       .w_gate_up = t.of(kFloat32, {2, 2, 1}, {1, 2, -1, 1}),
                                       .w_down = t.of(kFloat32, {2, 1, 1}, {3, 5}),
                                       .top_k = 1,
                                       .out = t.poisoned(kFloat32, {2, 1}),
                                       .routing_scale = 0.5,
                                       .norm_weight = t.of(kFloat32, {1}, {2}),
                                       .norm_eps = 0,
                                       .residual = x,
                                       .options = {.activation = Activation::kRelu}},
                    {20, -10.5}));
}

TEST_P(Gemms, QuantizedValuesAndTheirScalesFeedAGemm) {
  const QuantizeArguments rounded{.x = t.of(kFloat32, {2, 2}, {896, -2, 7, 14}),
                                  .out = t.poisoned(kFloat8E4M3, {2, 2}),
                                  .scale = t.poisoned(kFloat32, {2, 1})};
  EXPECT_TRUE(gives(rounded, {448, -1, 224, 448}));
  EXPECT_TRUE(gives(GemmArguments{.a = rounded.out,
                                  .b = t.of(kFloat8E5M2, {2, 1}, {2}),
                                  .out = t.poisoned(kFloat32, {2, 1}),
                                  .a_scale = rounded.scale,
                                  .b_scale = 0.5F},
                    {894, 21}));
}

TEST_P(Gemms, AGatedProductIsRoundedByRow) {
  const TensorView scale = t.poisoned(kFloat32, {2, 1});
  EXPECT_TRUE(gives(GemmQuantizeArguments{.a = t.of(kBFloat16, {2, 1}, {1, 2}),
                                          .b = t.of(kBFloat16, {1, 4}, {7, 1, 128, -2}),
                                          .out = t.poisoned(kFloat8E4M3, {2, 2}),
                                          .scale = scale,
                                          .activation = Activation::kRelu,
                                          .gated = true},
                    {448, -1, 448, -1}));
  EXPECT_EQ(values_of(scale), (Values{2, 8}));
}

GroupedGemmArguments groups(Tensors& t, const Values& offsets) {
  return {.a = t.normal(kFloat16, {8, 16}),
          .b = t.normal(kFloat16, {2, 16, 8}),
          .offsets = t.indices(offsets),
          .out = t.of(kFloat16, {8, 8}, {7})};
}

TEST(GemmErrors, NameTheArgumentAndWriteNothing) {
  Tensors t;
  for (const Values& offsets : {Values{5, 4}, Values{4, 9}, Values{-1, 8}, Values{0, 4, 8}}) {
    const GroupedGemmArguments arguments = groups(t, offsets);
    EXPECT_TRUE(rejects(arguments, "offsets"));
    EXPECT_TRUE(near(arguments.out, Values(64, 7)));
  }
  GroupedGemmArguments arguments = groups(t, {4, 8});
  arguments.b_scale = t.normal(kFloat32, {3});
  EXPECT_TRUE(rejects(arguments, "b_scale has shape [3]"));
  const TensorView square = t.normal(kFloat32, {4, 4});
  EXPECT_TRUE(rejects(GemmArguments{.a = square, .b = square, .out = square}, "out overlaps a"));
}

TEST(GemmDiscovery, NeedsNoMemoryAndNoDevice) {
  Tensors t;
  GroupedGemmArguments arguments = groups(t, {4, 8});
  for (TensorView* view : {&arguments.a, &arguments.b, &arguments.offsets, &arguments.out})
    view->data = nullptr;
  const bool has_cuda = !build_info().cuda_version.empty();
  for (const std::string& target : target_names()) {
    const bool found = !get_operators(arguments, {}, target).empty();
    EXPECT_EQ(found, has_cuda || target == "cpu") << target;
    EXPECT_TRUE(found || !explain(arguments, {}, target).empty()) << target;
  }
  EXPECT_THROW(get_operators(arguments, {}, "75"), InvalidArgument);
  EXPECT_EQ(explain(groups(t, {0, 4, 8})),
            std::vector<std::string>{"offsets has shape [3], but must have shape [G] = [2]"});
}

TEST(GemmDiscovery, AnExpertLayerAsksOnceForWorkspaceThatIsLinearInTheTokens) {
  Tensors t;
  const auto bytes = [&](std::int64_t tokens) {
    const MoeArguments arguments{.x = t.normal(kFloat16, {tokens, 32}),
                                 .w_gate_up = t.normal(kFloat16, {2, 16, 32}),
                                 .w_down = t.normal(kFloat16, {2, 32, 8}),
                                 .expert_ids = t.of(kInt32, {tokens, 1}, {0, 1}),
                                 .expert_weights = t.normal(kFloat16, {tokens, 1}),
                                 .out = t.poisoned(kFloat16, {tokens, 32})};
    std::vector<std::size_t> requests;
    moe(arguments, {.allocate = [&](std::size_t size) {
          requests.push_back(size);
          return t.poisoned(kInt8, {static_cast<std::int64_t>(size)}).data;
        }});
    EXPECT_EQ(requests, std::vector{workspace_size(arguments)});
    return workspace_size(arguments);
  };
  EXPECT_LE(bytes(4096), 4 * bytes(1024));
}

RoutedMoeArguments routed_layer(Tensors& t) {
  return {.x = t.normal(kBFloat16, {100, 72}),
          .logits = t.normal(kFloat32, {100, 4}),
          .w_gate_up = t.normal(kBFloat16, {4, 16, 72}),
          .w_down = t.normal(kBFloat16, {4, 72, 8}),
          .top_k = 2,
          .out = t.poisoned(kBFloat16, {100, 72}),
          .norm_weight = t.normal(kBFloat16, {72})};
}

TEST(GemmDiscovery, CallsOfSeveralStepsAskOnceForTheWorkspaceThatTheyName) {
  Tensors t;
  const auto check = [&](const auto& arguments) {
    std::vector<std::size_t> requests;
    call(arguments, {.allocate = [&](std::size_t size) {
           requests.push_back(size);
           return t.poisoned(kInt8, {static_cast<std::int64_t>(size)}).data;
         }});
    EXPECT_EQ(requests, std::vector{workspace_size(arguments)});
  };
  const RoutedMoeArguments layer = routed_layer(t);
  check(layer);
  check(GemmArguments{.a = layer.x,
                      .b = t.normal(kBFloat16, {72, 72}),
                      .out = layer.out,
                      .norm_weight = layer.norm_weight});
}

TEST(GemmDiscovery, ARoutedLayerTakesTheBestBackEndThatHasBothOfItsGemms) {
  Tensors t;
  RoutedMoeArguments arguments = routed_layer(t);
  EXPECT_EQ(get_operators(arguments).at(0).name, "cpu.steps");
  if (build_info().cuda_version.empty()) return;
  EXPECT_EQ(get_operators(arguments, {}, "80").at(0).name, "portable.steps");
  if (!TILEWRIGHT_WITH_HOPPER) return;
  EXPECT_EQ(get_operators(arguments, {.backend = "hopper.steps"}, "90a").size(), 1);

  for (TensorView* view : {&arguments.x, &arguments.w_gate_up, &arguments.w_down}) {
    view->data = nullptr;
    view->dtype = kFloat32;
  }
  EXPECT_EQ(get_operators(arguments, {}, "90a").at(0).name, "portable.steps");
  EXPECT_FALSE(explain(arguments, {.backend = "hopper.steps"}, "90a").empty());
}

}  // namespace
}  // namespace tilewright::testing
