// Which problems the decode kernel takes, and how it splits their keys.
#include "ops/attention/hopper/decode/launch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "cuda/tile/vector_rows.h"

namespace tilewright::cuda::decode {
namespace {

constexpr int kMostClusters = 65535;  ///< Along the grid's second axis.

bool is_short(std::int64_t offset) { return offset >= 0 && offset < kNoSlot; }

int packs_of(const AttentionProblem& problem) {
  return problem.kv_heads * ceil_div(problem.group_size(), kPackedHeads);
}

/// Lengths are on the device, so the host knows only this bound.
int most_keys(const AttentionProblem& problem) {
  return static_cast<int>(
      std::min(1.0 * problem.kv_rows, 1.0 + problem.band.left + problem.band.right));
}

/// The clusters share out as many warps as run at once, and each gets at least four.
void split_keys(Params& params, const Target& target) {
  constexpr double kEarlyBytes = 104 * 1024;  // For each SM.
  constexpr double kHandoffBytes = 60 * 1024;
  const AttentionProblem& problem = params.attention;
  const int clusters = problem.q_rows * params.packs.value();
  const int warps_on_an_sm = problem.dim == 64 ? 16 : problem.dim == 128 ? 12 : 8;
  const int warps =
      std::min({warps_on_an_sm * target.processors / clusters,
                2 * ceil_div(most_keys(problem), kBlockKeys), kMaxWarps * kMaxSplits});
  const int shift = std::bit_width(static_cast<unsigned>(max(warps, 4))) - 1;
  params.warp_shift = min(shift, 3);
  params.split_shift = shift - params.warp_shift;

  // With wide heads, only one CTA of eight warps fits an SM, and large clusters cannot use every
  // SM. Those that were left over would wait for a second wave.
  const double sms = target.processors * (params.splits() >= 4 ? 0.9 : 1.0);
  if (problem.dim >= 128 && params.warps() == kMaxWarps && clusters * params.splits() > sms) {
    params.warp_shift = 2;
    if (problem.dim == 128 && params.splits() < kMaxSplits) ++params.split_shift;
  }

  const double round_bytes =  // For each SM, as each warp takes one block.
      4.0 * problem.dim * kBlockKeys * params.partials() * clusters / target.processors;
  params.early_blocks = static_cast<int>(std::lround(kEarlyBytes / round_bytes));
  params.handoff_blocks = max(static_cast<int>(std::lround(kHandoffBytes / round_bytes)), 1);
}

}  // namespace

Rows rows_of(const Strided& tensor) {
  const auto chunks = [](std::int64_t n) { return static_cast<std::uint32_t>(n / kChunk); };
  return {tensor.data, chunks(tensor.batch), chunks(tensor.head), chunks(tensor.row)};
}

Words words_of(const Indices& indices) {
  const auto words = [&](std::int64_t n) {
    return static_cast<std::uint32_t>(indices.wide ? 2 * n : n);
  };
  return {static_cast<const std::int32_t*>(indices.data), words(indices.row), words(indices.column),
          indices.wide};
}

bool fits_rows(const Strided& tensor, DType dtype, int pages, int heads, int rows, int dim) {
  return tensor.dtype == dtype &&
         has_vector_rows(tensor.data, tensor.column, {tensor.batch, tensor.head, tensor.row}) &&
         is_short(tensor.offset(pages - 1, heads - 1, rows - 1, dim) / kChunk);
}

bool fits_words(const Indices& indices, int rows, int columns) {
  return is_short(indices.row) && is_short(indices.column) &&
         is_short(2 * ((indices.row * rows) + (indices.column * columns)));
}

OperatorInfo description() {
  return {.name = "hopper.decode",
          .backend = Backend::kHopper,
          .tile_rows = kPackedHeads,
          .tile_columns = kBlockKeys,
          .cluster = kMaxSplits};
}

std::string_view refusal(const AttentionProblem& p, const Target& target) {
  const DType dtype = p.q.dtype;
  if (p.layout != KvLayout::kPaged) return "it takes a paged cache";
  if (size_of(dtype) != 2) return "it takes float16 or bfloat16";
  if (p.value_dim != p.dim || (p.dim != 64 && p.dim != 128 && p.dim != 256)) {
    return "it takes head dims of 64, 128 and 256";
  }
  if (p.alibi_slopes.data != nullptr || p.tree_width < kMaxLength || p.batch_invariant ||
      !p.q_scale.is_one() || !p.k_scale.is_one() || !p.v_scale.is_one() || !p.out_scale.is_one()) {
    return "it has no ALiBi, trees, scales or batch invariance";
  }
  if (p.batch == 0 || p.kv_rows == 0 || p.pages == 0) return "there are no keys";
  const auto is_tokens = [&](const Strided& x) {
    return fits_rows(x, dtype, 1, p.heads, p.q_rows, p.dim);
  };
  const auto is_cache = [&](const Strided& x) {
    return fits_rows(x, dtype, p.pages, p.kv_heads, p.page_size, p.dim);
  };
  if (!is_tokens(p.q) || !is_tokens(p.out) || !is_cache(p.k) || !is_cache(p.v) ||
      !fits_words(p.cu_seqlens_q, p.batch) || !fits_words(p.kv_lens, p.batch) ||
      !fits_words(p.block_table, p.batch, ceil_div(p.kv_rows, p.page_size))) {
    return "it needs one type throughout, aligned rows, and no tensor over 64 GiB";
  }
  if (p.k.batch != p.v.batch || p.k.head != p.v.head || p.k.row != p.v.row ||
      p.k.data == p.v.data) {
    return "it needs two caches of one layout";
  }
  if (p.q_rows > kMaxTokens || std::int64_t{p.q_rows} * packs_of(p) > kMostClusters) {
    return "it takes at most 256 tokens, and 65,535 packs of heads";
  }
  return target.processors < kMaxSplits ? "it needs an SM for each split" : "";
}

// Each token reads all its keys. Their split is fixed before the lengths are known, so a share of
// the time that one long request would take alone counts too.
double cost(const AttentionProblem& problem, const Target& target, double bytes_per_microsecond) {
  constexpr double kLaunchMicroseconds = 3;
  constexpr double kBytesPerMicrosecondOfAWarp = 5.5e3;
  constexpr double kShareOfSkew = 0.05;
  const double bytes = 4.0 * most_keys(problem) * problem.dim;  // Of one cluster.
  const double together = bytes * problem.q_rows * packs_of(problem) / bytes_per_microsecond;
  const double alone =
      bytes / make_params(problem, target).partials() / kBytesPerMicrosecondOfAWarp;
  return kLaunchMicroseconds + std::max(together, alone) +
         (problem.batch > 1 ? kShareOfSkew * alone : 0);
}

Params make_params(const AttentionProblem& problem, const Target& target) {
  Params params{.attention = problem,
                .q = rows_of(problem.q),
                .out = rows_of(problem.out),
                .cache = rows_of(problem.k),
                .cu_seqlens_q = words_of(problem.cu_seqlens_q),
                .kv_lens = words_of(problem.kv_lens),
                .block_table = words_of(problem.block_table),
                .group_size = problem.group_size(),
                .packs = Divisor(packs_of(problem)),
                .packs_per_kv_head = Divisor(packs_of(problem) / problem.kv_heads),
                .page_size = Divisor(problem.page_size),
                .scale = static_cast<float>(problem.scale)};
  split_keys(params, target);
  return params;
}

LaunchShape shape_of(const Params& params) {
  const int heads = min(params.group_size, kPackedHeads);
  return {.grid = dim3(params.splits(), params.attention.q_rows * params.packs.value()),
          .threads = 32 * params.warps(),
          .shared_bytes = params.warps() * heads * partial_pitch(params.attention.dim) * 4,
          .cluster = params.splits(),
          .spreads = true,
          .pdl = true};
}

}  // namespace tilewright::cuda::decode
