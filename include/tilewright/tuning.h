// Finds the fastest operator for a problem by timing, and makes plain calls use it.
// docs/tune.md describes the search, and the command that drives it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "tilewright/attention.h"
#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/gemm.h"
#include "tilewright/packed_weights.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// A product of matrices with no gaps. The output is row-major.
struct GemmShape {
  std::int64_t m = 0, n = 0, k = 0;
  std::int64_t groups = 0;  ///< Above 0 for a grouped product, where `m` counts all rows.
  bool a_column_major = false, b_column_major = false;
  DType a = DType::kFloat16, b = DType::kFloat16, out = DType::kFloat16;
  bool block_scales = false;  ///< For an 8-bit b, and an fp8 a: a scale for each block of K.
  /// 4-bit weights, in place of `b` and its order. They stand for those with zeros too.
  std::optional<WeightFormat> packed_b;
  /// Of int4's groups: 32, 64, 128, or -1 for all of K. Of block scales: 32 or 128. 0 means 128.
  std::int64_t group_size = 0;
};

/// Attention over `batch` requests of equal length.
struct AttentionShape {
  std::int64_t batch = 1, heads = 0, kv_heads = 0, q_len = 0, kv_len = 0, dim = 0, value_dim = 0;
  std::int64_t page_size = 0;  ///< Above 0 for a paged cache.
  std::int64_t window = -1;    ///< As Window::left.
  bool causal = false;
  DType dtype = DType::kFloat16;
};

/// How an operator cuts up its work.
struct Tiling {
  int rows = 0, columns = 0, depth = 0;  ///< Of a tile. In attention: queries, keys and 0.
  int band = 1;                          ///< Rows of tiles that are taken together.
  int splits = 1;                        ///< The most blocks that share a tile's K.
  int stages = 1;

  friend bool operator==(const Tiling&, const Tiling&) = default;
};

struct TuningEntry {
  std::variant<GemmShape, AttentionShape> shape;
  std::string device;  ///< As `tuning_name` gives it.
  std::string operator_name;
  std::optional<Tiling> tiling;  ///< If it is given, the operator must still have it.
};

struct PassedOver {
  std::size_t entry = 0;  ///< Its index.
  std::string reason;
};

/// Such as "NVIDIA H100 80GB HBM3" or "CPU avx512". Devices of one name share their tuning.
TILEWRIGHT_API std::string tuning_name(Device device);

/// From now on, calls of these shapes run these operators, unless they name a back end or ask for
/// `batch_invariant`. This replaces all earlier entries, and may run beside calls on other threads.
/// Of two entries for one shape, the later counts. Returns those that cannot be used here.
TILEWRIGHT_API std::vector<PassedOver> install_tuning(std::span<const TuningEntry> entries);

enum class Effort : std::uint8_t {
  kDefaultOnly,  ///< No search: time the cost model's choice.
  kPruned,       ///< Leave out what the cost model rules out, and drop slow operators early.
  kExhaustive,   ///< Every operator runs to the end.
};

struct SearchOptions {
  Effort effort = Effort::kPruned;
  int most_launches = 1000;         ///< Of one operator, in one round.
  double final_milliseconds = 150;  ///< For each operator in the last round.
  bool warm_up = true;
  bool flush_instruction_cache = false;  ///< Before each launch, outside the timed span.

  /// Whether the named operator gives the right result. No operator wins, or puts another out of
  /// the race, before this has said so. One that has never run on its hardware is asked about
  /// before its first launch, and is never pruned. If this is empty, those are left out and all
  /// others are trusted.
  std::function<bool(const std::string& operator_name)> is_right;

  /// Launches another library's kernel on a copy of the operands, in `Context::stream`, to be timed
  /// beside the finalists. On a GPU it runs during a graph capture.
  std::function<void(int copy)> peer;
};

struct Measurement {
  std::string operator_name;
  Tiling tiling;
  double estimate = 0;      ///< The cost model's, in microseconds.
  int rounds = 0;           ///< That it ran in: 0 if it was pruned.
  int launches = 0;         ///< Timed in the last of those rounds.
  double microseconds = 0;  ///< A launch, in that round.
  /// The default's time in that round, or 0 if it is wrong. Clocks change from round to round, so
  /// operators that left in different rounds compare only through this.
  double default_microseconds = 0;
  bool wrong = false;
};

struct SearchResult {
  /// By rising estimate, and then those that have never run. The first is the default.
  std::vector<Measurement> measurements;
  std::optional<std::size_t> winner;  ///< An index. There is none if all are wrong.
  double peer_microseconds = 0;
};

/// Races the operators that support the arguments, within `context.backend`. Launches cycle through
/// `copies`, which may differ only in their addresses, and overwrite their outputs many times. On a
/// GPU, `context.stream` must be a stream of the caller's own, as the default cannot be captured.
TILEWRIGHT_API SearchResult search(const std::vector<GemmArguments>& copies,
                                   const SearchOptions& options, const Context& context = {});
TILEWRIGHT_API SearchResult search(const std::vector<GroupedGemmArguments>& copies,
                                   const SearchOptions& options, const Context& context = {});
TILEWRIGHT_API SearchResult search(const std::vector<AttentionArguments>& copies,
                                   const SearchOptions& options, const Context& context = {});
TILEWRIGHT_API SearchResult search(const std::vector<PagedAttentionArguments>& copies,
                                   const SearchOptions& options, const Context& context = {});

}  // namespace tilewright
