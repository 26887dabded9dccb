// Packing and multiplying from C++, and the rule that keeps narrow weights from other operators.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "assertions.h"
#include "dispatch/dispatch.h"
#include "ops/all.h"
#include "tensors.h"

namespace tilewright::testing {
namespace {

TensorView bytes(Tensors& t, Shape shape, auto value_at) {
  const TensorView view = t.poisoned(kUInt8, shape);
  for (std::int64_t i = 0; i < count_of(view); ++i)
    static_cast<std::uint8_t*>(view.data)[i] = static_cast<std::uint8_t>(value_at(i));
  return view;
}

TensorView as(TensorView view, DType dtype) {
  view.dtype = dtype;
  return view;
}

std::span<std::byte> room_for(Tensors& t, const PackArguments& arguments) {
  const std::size_t size = packed_size(arguments);
  return {static_cast<std::byte*>(t.poisoned(kUInt8, {static_cast<std::int64_t>(size)}).data),
          size};
}

PackedWeights packed(Tensors& t, const PackArguments& arguments) {
  return pack_weights(arguments, room_for(t, arguments));
}

void add_hex(std::map<std::string, std::string>& lines, const std::string& format,
             const PackedWeights& w) {
  const auto add = [&](const char* name, const std::optional<TensorView>& view) {
    if (!view) return;
    constexpr std::string_view kDigits = "0123456789abcdef";
    std::string& text = lines[format + "." + name];
    for (const std::uint8_t byte : std::span(static_cast<std::uint8_t*>(view->data),
                                             count_of(*view) * size_of(view->dtype))) {
      text += {kDigits[byte / 16], kDigits[byte % 16]};
    }
  };
  add("codes", w.codes);
  add("scales", w.scales);
  add("zeros", w.zeros);
  add("global_scale", w.global_scale);
  add("order", w.order);
}

// test_pack_weights.py packs the same checkpoint, and reads the same file.
TEST(PackWeights, MakesTheBytesThatPythonDoes) {
  Tensors t;
  const auto pattern = [](std::int64_t i) { return i * i * 7 / 3 % 251; };
  const auto numbers = [&](int count, int first) {
    Values values;
    for (int i = 0; i < count; ++i) values.push_back(static_cast<double>(pattern(first + i)));
    return values;
  };
  Values groups;
  for (const int step : {5, 7}) {
    for (int k = 0; k < 96; ++k) groups.push_back((k * step % 96) >> 5);
  }
  const TensorView codes = bytes(t, {2, 3, 48}, pattern);
  std::map<std::string, std::string> got;
  add_hex(got, "int4",
          packed(t, {.codes = codes,
                     .scales = t.of(kFloat16, {2, 3, 3}, numbers(18, 100)),
                     .zeros = bytes(t, {2, 3, 3}, [&](auto i) { return pattern(200 + i) % 16; }),
                     .g_idx = t.of(kInt64, {2, 96}, groups)}));
  const TensorView e4m3 = bytes(t, {3, 3}, [&](auto i) { return pattern(300 + i) % 64; });
  add_hex(
      got, "nvfp4",
      packed(t, {.format = WeightFormat::kNvfp4,
                 .codes = narrowed(TensorView::contiguous(codes.data, kUInt8, {3, 48}), 1, 0, 24),
                 .scales = as(e4m3, kFloat8E4M3),
                 .global_scale = t.of(kFloat32, {3}, numbers(3, 400))}));

  std::map<std::string, std::string> wanted;
  std::istringstream file(
#include "data/packed.inc"
  );
  for (std::string name; file >> name;) file >> wanted[name];
  EXPECT_EQ(got, wanted);
}

/// Two rows of 32. The first has the codes 1 and 15 in turn, and the second 9 and 2.
PackArguments two_rows(Tensors& t) {
  return {.codes = bytes(t, {2, 16}, [](auto i) { return i < 16 ? 0xF1 : 0x29; }),
          .scales = t.of(kBFloat16, {2, 1}, {0.5, 2})};
}

GemmArguments product(Tensors& t, const PackArguments& weights) {
  return {.a = t.of(kFloat16, {1, 32}, {1, 3}),
          .out = t.poisoned(kFloat32, {1, 2}),
          .packed_b = packed(t, weights)};
}

TEST(PackedGemm, MultipliesByTrueValues) {
  Tensors t;
  PackArguments nvfp4 = two_rows(t);
  nvfp4.format = WeightFormat::kNvfp4;
  nvfp4.scales = t.of(kFloat8E4M3, {2, 2}, {1, 3});
  nvfp4.global_scale = 0.25F;
  const GemmArguments integers = product(t, two_rows(t));
  const GemmArguments floats = product(t, nvfp4);
  for (const char* backend : {"cpu", "reference"}) {
    gemm(integers, {.backend = backend});
    EXPECT_TRUE(near(integers.out, {16 * (-7 + 21) * 0.5, 16 * (1 - 18) * 2}));
    gemm(floats, {.backend = backend});
    EXPECT_TRUE(near(floats.out, {8 * (0.5 - 18), 8 * (-0.5 + 3)}));
  }
}

TEST(PackedGemm, TakesOnlyOneFormOfB) {
  Tensors t;
  GemmArguments both = product(t, two_rows(t));
  both.b = t.normal(kFloat16, {32, 2});
  EXPECT_TRUE(rejects(both, "b is given both"));
}

TEST(PackWeights, NamesWhatIsWrongAndWritesNothing) {
  Tensors t;
  const PackArguments good = two_rows(t);
  const std::span<std::byte> memory(static_cast<std::byte*>(t.poisoned(kUInt8, {512}).data), 512);
  const auto error_of = [&](auto change, std::span<std::byte> room) -> std::string {
    PackArguments arguments = good;
    change(arguments);
    try {
      pack_weights(arguments, room);
    } catch (const InvalidArgument& error) {
      return error.what();
    }
    return "accepted";
  };
  const auto blames = [&](const char* name, auto change) {
    const std::string error = error_of(change, memory);
    EXPECT_TRUE(error.starts_with(name)) << error;
  };
  blames("format", [](auto& a) { a.format = static_cast<WeightFormat>(3); });
  blames("codes", [](auto& a) { a.codes.dtype = kInt8; });
  blames("codes", [](auto& a) { a.codes.device = a.scales.device = Device::cuda(); });
  blames("scales", [](auto& a) { a.format = WeightFormat::kMxfp4; });
  blames("scales", [&](auto& a) { a.scales = t.normal(kFloat16, {2, 2}); });
  blames("scales", [&](auto& a) { a.scales = t.normal(kFloat16, {1, 1}); });
  blames("zeros", [&](auto& a) { a.zeros = t.normal(kFloat16, {2, 1}); });
  blames("global_scale", [](auto& a) { a.global_scale = 2.0F; });
  blames("g_idx", [&](auto& a) { a.g_idx = t.of(kInt32, {32}, {0, 1}); });
  blames("memory overlaps", [&](auto& a) { a.codes.data = memory.data(); });
  EXPECT_TRUE(
      error_of([](auto&) {}, memory.first(packed_size(good) - 1)).starts_with("memory has"));
  EXPECT_TRUE(error_of([](auto&) {}, memory.subspan(4)).starts_with("memory is at"));
  EXPECT_EQ(std::ranges::count(memory, std::byte{0xFF}), 512);
}

/// Makes each tensor of a valid call uint8 in turn.
template <class Arguments>
void expect_no_tensor_of_bytes(Arguments arguments) {
  EXPECT_NO_THROW(get_operators(arguments));
  const auto spoil = [&](const char* name, TensorView& view) {
    const DType dtype = std::exchange(view.dtype, kUInt8);
    const std::vector<std::string> lines = explain(arguments);
    EXPECT_THROW(get_operators(arguments), InvalidArgument) << Op<Arguments>::kName << " " << name;
    EXPECT_TRUE(lines.size() == 1 && lines[0].find("uint8") != std::string::npos) << name;
    view.dtype = dtype;
  };
  Op<Arguments>::fields(arguments, [&](auto /*role*/, const char* name, auto&& field, auto...) {
    using Field = std::remove_cvref_t<decltype(field)>;
    if constexpr (std::is_same_v<Field, TensorView>) {
      spoil(name, field);
    } else if constexpr (std::is_same_v<Field, std::optional<TensorView>>) {
      if (field) spoil(name, *field);
    } else if constexpr (std::is_same_v<Field, Scale>) {
      if (auto* view = std::get_if<TensorView>(&field)) spoil(name, *view);
    } else if constexpr (std::is_same_v<Field,
                                        std::tuple<TensorView&, std::optional<PackedWeights>&>>) {
      spoil(name, std::get<0>(field));
    }
  });
}

TEST(UInt8, IsRefusedOutsidePackedWeights) {
  Tensors t;
  const auto floats = [&](Shape shape) { return t.normal(kFloat32, shape); };
  AttentionArguments dense = t.dense({});
  dense.mask = floats({3, 5});
  expect_no_tensor_of_bytes(dense);
  expect_no_tensor_of_bytes(WriteKvCacheArguments{.k = floats({1, 1, 8}),
                                                  .v = floats({1, 1, 8}),
                                                  .k_cache = floats({1, 4, 1, 8}),
                                                  .v_cache = floats({1, 4, 1, 8}),
                                                  .slots = t.indices({0})});
  expect_no_tensor_of_bytes(GemmArguments{.a = floats({2, 4}),
                                          .b = floats({4, 3}),
                                          .out = floats({2, 3}),
                                          .bias = floats({3}),
                                          .c = floats({2, 3}),
                                          .a_scale = floats({2, 1}),
                                          .b_scale = floats({1, 3})});
  expect_no_tensor_of_bytes(MoeArguments{.x = floats({1, 4}),
                                         .w_gate_up = floats({2, 6, 4}),
                                         .w_down = floats({2, 4, 3}),
                                         .expert_ids = t.of(kInt32, {1, 1}, {0}),
                                         .expert_weights = floats({1, 1}),
                                         .out = floats({1, 4})});
  expect_no_tensor_of_bytes(QuantizeArguments{
      .x = floats({2, 4}), .out = t.poisoned(kFloat8E4M3, {2, 4}), .scale = floats({2, 1})});
}

/// It would take anything, as a kernel does that was written before a feature.
struct Unaware final : Operator<GemmProblem> {
  Unaware() : Operator({.name = "cpu.unaware", .backend = Backend::kCpu}) {}
  [[nodiscard]] std::string_view refusal(const GemmProblem&, const Target&) const override {
    return {};
  }
  [[nodiscard]] double cost(const GemmProblem&, const Target&) const override { return 0; }
  void run(const GemmProblem&, const Launch&) const override {}
};

TEST(Features, KeepAProblemFromAnOperatorThatDoesNotListThem) {
  Tensors t;
  const TensorView out = t.poisoned(kFloat32, {1, 64});
  const GemmArguments plain{
      .a = t.normal(kFloat8E4M3, {1, 64}), .b = t.normal(kFloat8E4M3, {64, 64}), .out = out};
  GemmArguments widening = plain;
  widening.a = t.normal(kBFloat16, {1, 64});
  GemmArguments small_blocks = plain;
  small_blocks.b_scale = t.normal(kFloat32, {2, 2});

  const Unaware unaware;
  EXPECT_EQ(unaware.missing_feature(validate(plain)), "");
  for (const GemmArguments& arguments : {widening, small_blocks, product(t, two_rows(t))}) {
    const GemmProblem problem = validate(arguments);
    EXPECT_NE(unaware.missing_feature(problem), "");
    // Not even as the winner of a tuning.
    tune::publish<GemmProblem>({{tuning_key(problem, Device::cpu()), &unaware}});
    EXPECT_EQ(tune::tuned_choice(problem, Device::cpu(), {}), nullptr);
  }
  tune::publish<GemmProblem>({});
}

TEST(Features, KeepTunedAndRecentChoicesApart) {
  Tensors t;
  const GemmArguments large{.a = t.normal(kFloat8E4M3, {1, 256}),
                            .b = t.normal(kFloat8E4M3, {256, 64}),
                            .out = t.poisoned(kFloat32, {1, 64}),
                            .a_scale = narrowed(t.normal(kFloat32, {1, 8}), 1, 0, 2)};
  GemmArguments small = large;
  std::get<TensorView>(small.a_scale).shape[1] = 8;  // The same address and strides.
  EXPECT_NE(tuning_key(validate(large), {}), tuning_key(validate(small), {}));
  gemm(large);
  EXPECT_NE(recent_choice(validate(large), target_for({}, {})), nullptr);
  EXPECT_EQ(recent_choice(validate(small), target_for({}, {})), nullptr);
}

}  // namespace
}  // namespace tilewright::testing
