// The one mechanism that picks kernels. Each operation lists its operators; each operator says
// whether it supports a problem, and what that would cost.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tilewright {

enum class Backend : std::uint8_t { kBlackwell, kHopper, kPortable, kCpu, kReference };

/// What a choice of kernel may depend on. It can be filled in with no such device at hand.
struct Target {
  int sm = 0;             ///< Compute capability, such as 90; 0 for the CPU.
  int processors = 1;     ///< SMs, or CPU threads.
  int shared_memory = 0;  ///< The most that one CTA may use, in bytes.
};

/// What some problems need and few operators have. Dispatch offers an operator no problem that
/// needs a feature which it does not list, so its kernels need not know that the feature exists.
enum Feature : std::uint8_t {
  kPackedWeights = 1,     ///< 4-bit weights.
  kWideningWeights = 2,   ///< 8-bit weights under 16-bit activations.
  kSmallScaleBlocks = 4,  ///< Scale blocks with a side of 32.
};
using Features = unsigned;
inline constexpr Features kAllFeatures = ~0U;

struct OperatorInfo {
  std::string name;  ///< Starts with the back end's name and a dot.
  Backend backend = Backend::kReference;
  int tile_rows = 0, tile_columns = 0;  ///< In attention: queries and keys.
  int stages = 1, cluster = 1;
  int tile_depth = 0;  ///< In a GEMM: how much of K one stage holds.
  int band = 1;        ///< In a GEMM: the rows of tiles in a raster group.
  int splits = 1;      ///< In a GEMM: the most CTAs that share a tile under split-K.
  /// It has not run on its hardware. So a call takes it only if it is named, or has won in tuning.
  bool never_run = false;
  Features features = 0;
};

/// What a launch needs besides its problem. The target's device is already current.
struct Launch {
  Target target;
  void* stream = nullptr;
  void* workspace = nullptr;  ///< Uninitialised.
};

template <class Problem>
class Operator {
 public:
  explicit Operator(OperatorInfo info) : info_(std::move(info)) {}
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;
  virtual ~Operator() = default;

  [[nodiscard]] const OperatorInfo& info() const { return info_; }

  /// Why this operator is not to be asked about the problem, or an empty view if it may be.
  [[nodiscard]] std::string_view missing_feature(const Problem& problem) const {
    if constexpr (requires { features_of(problem); }) {
      const Features missing = features_of(problem) & ~info_.features;
      if ((missing & kPackedWeights) != 0) return "takes no 4-bit weights";
      if ((missing & kWideningWeights) != 0) return "takes no 8-bit weights under 16-bit inputs";
      if ((missing & kSmallScaleBlocks) != 0) return "takes no scale blocks of 32";
    }
    return {};
  }

  /// Why this operator cannot run the problem, or an empty view if it can. It may look at
  /// addresses, for their alignment, but reads no memory.
  [[nodiscard]] virtual std::string_view refusal(const Problem& problem,
                                                 const Target& target) const = 0;

  /// Estimated microseconds. Only the order among operators matters.
  [[nodiscard]] virtual double cost(const Problem& problem, const Target& target) const = 0;

  [[nodiscard]] virtual std::size_t workspace_size(const Problem& /*problem*/,
                                                   const Target& /*target*/) const {
    return 0;
  }

  /// The problem is supported and its output is not empty.
  virtual void run(const Problem& problem, const Launch& launch) const = 0;

 private:
  OperatorInfo info_;
};

template <class Problem>
using OperatorList = std::vector<std::unique_ptr<const Operator<Problem>>>;

}  // namespace tilewright
