// Top-k routing: from a router's logits to the experts and weights that `moe` takes.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/declaration.h"
#include "core/host_device.h"
#include "ops/route/problem.h"
#include "tilewright/route.h"

namespace tilewright {

/// By Scoring.
inline constexpr std::array<std::string_view, 3> kScoringNames{"softmax", "sigmoid",
                                                               "sqrtsoftplus"};

inline std::span<const std::string_view> names_of(Scoring /*any*/) { return kScoringNames; }

template <>
struct Op<RouteArguments> {
  static constexpr const char* kName = "route";
  static constexpr auto kCall = route;

  static void fields(auto& a, auto&& visit) {
    visit(kInput, "logits", a.logits);
    visit(kInput, "top_k", a.top_k);
    visit(kInput, "scoring", a.scoring);
    visit(kInput, "renormalize", a.renormalize);
    visit(kInput, "bias", a.bias);
    visit(kInput, "groups", a.groups);
    visit(kInput, "top_groups", a.top_groups);
    visit(kInput, "scale", a.scale);
    const auto choices = [&](DType dtype) {
      if (a.logits.rank != 2) return OutputLayout(dtype, {Extent{}, Extent{}});
      const auto top_k = clamp<std::int64_t>(a.top_k, 0, kMaxRoutedExperts);
      return OutputLayout(dtype, {{.tensor = &a.logits}, {.count = top_k}});
    };
    visit(kOutput, "ids", a.ids, [&] { return choices(DType::kInt32); });
    visit(kOutput, "weights", a.weights, [&] { return choices(DType::kFloat32); });
  }
};

RouteProblem validate(const RouteArguments& arguments, Purpose purpose = Purpose::kRun);

namespace reference {
void run(const RouteProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<RouteProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<RouteProblem>& list);
}

template <>
inline constexpr Backends<RouteProblem> kBackends<RouteProblem>{reference::run, cpu::add_operators,
                                                                cuda::add_portable_operators};

inline bool has_empty_output(const RouteProblem& p) { return p.tokens == 0; }

}  // namespace tilewright
