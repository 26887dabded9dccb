// Which problems the fused decode kernel takes, how it splits their keys, and its launch.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>

#include "cuda/runtime.h"
#include "cuda/tile/vector_rows.h"
#include "ops/append_attention/hopper/params.h"
#include "ops/append_attention/op.h"

namespace tilewright::cuda::decode {
namespace {

constexpr int kMostClusters = 65535;  ///< Along the grid's second axis.
constexpr int kChunk = 8;             ///< Elements in 16 bytes.

bool is_aligned(const Strided& tensor, DType dtype) {
  return tensor.dtype == dtype &&
         has_vector_rows(tensor.data, tensor.column, {tensor.batch, tensor.head, tensor.row});
}
bool is_aligned_or_absent(const Matrix& matrix, DType dtype) {
  return matrix.data == nullptr ||
         (matrix.dtype == dtype && has_vector_rows(matrix.data, matrix.column, {matrix.row}));
}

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

/// Whether Rows and Words can reach all of each tensor.
bool has_short_offsets(const AppendAttentionProblem& given) {
  const AttentionProblem& p = given.attention;
  const auto fits = [](std::int64_t offset) { return offset >= 0 && offset < kNoSlot; };
  const auto rows_fit = [&](const Strided& tensor, int pages, int heads, int rows) {
    return fits(tensor.offset(pages - 1, heads - 1, rows - 1, p.dim) / kChunk);
  };
  const auto words_fit = [&](const Indices& indices, int rows, int columns = 0) {
    return fits(indices.row) && fits(indices.column) &&
           fits(2 * ((indices.row * rows) + (indices.column * columns)));
  };
  const HeadTransform& transform = given.transform;
  return rows_fit(p.q, 1, p.heads, p.q_rows) && rows_fit(p.out, 1, p.heads, p.q_rows) &&
         rows_fit(given.new_k, 1, p.kv_heads, p.q_rows) &&
         rows_fit(given.new_v, 1, p.kv_heads, p.q_rows) &&
         rows_fit(p.k, p.pages, p.kv_heads, p.page_size) && words_fit(p.cu_seqlens_q, p.batch) &&
         words_fit(p.kv_lens, p.batch) && words_fit(transform.positions, p.q_rows) &&
         words_fit(p.block_table, p.batch, ceil_div(p.kv_rows, p.page_size)) &&
         fits(transform.cos_sin.row * transform.table_rows / kChunk);
}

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

Params make_params(const AppendAttentionProblem& given, const Target& target) {
  const AttentionProblem& problem = given.attention;
  Params params{given};
  params.q = rows_of(problem.q);
  params.k = rows_of(given.new_k);
  params.v = rows_of(given.new_v);
  params.out = rows_of(problem.out);
  params.cache = rows_of(problem.k);
  params.cu_seqlens_q = words_of(problem.cu_seqlens_q);
  params.kv_lens = words_of(problem.kv_lens);
  params.block_table = words_of(problem.block_table);
  params.positions = words_of(given.transform.positions);
  params.table_row = static_cast<std::uint32_t>(given.transform.cos_sin.row / kChunk);
  params.group_size = problem.group_size();
  params.packs = Divisor(packs_of(problem));
  params.packs_per_kv_head = Divisor(packs_of(problem) / problem.kv_heads);
  params.page_size = Divisor(problem.page_size);
  params.scale = static_cast<float>(problem.scale);

  split_keys(params, target);
  return params;
}

class DecodeOperator final : public Operator<AppendAttentionProblem> {
 public:
  DecodeOperator()
      : Operator({.name = "hopper.decode",
                  .backend = Backend::kHopper,
                  .tile_rows = kPackedHeads,
                  .tile_columns = kBlockKeys,
                  .cluster = kMaxSplits}) {}

  [[nodiscard]] std::string_view refusal(const AppendAttentionProblem& given,
                                         const Target& target) const override {
    const AttentionProblem& p = given.attention;
    const HeadTransform& transform = given.transform;
    const DType dtype = p.q.dtype;
    if (size_of(dtype) != 2) return "takes float16 or bfloat16";
    if (p.value_dim != p.dim || (p.dim != 64 && p.dim != 128 && p.dim != 256)) {
      return "takes head dims of 64, 128 and 256";
    }
    if (p.alibi_slopes.data != nullptr || p.batch_invariant || !p.q_scale.is_one() ||
        !p.k_scale.is_one() || !p.v_scale.is_one() || !p.out_scale.is_one()) {
      return "has no ALiBi, scales or batch invariance";
    }
    if (transform.pairs > 0 && (transform.interleaved || transform.pairs % kChunk != 0)) {
      return "turns halves, in multiples of 16 dims";
    }
    if (p.batch == 0 || p.kv_rows == 0 || p.pages == 0) return "there are no keys";
    if (transform.pairs > 0 && transform.table_rows == 0) return "there are no positions";
    const DType table = transform.cos_sin.dtype == DType::kFloat32 ? DType::kFloat32 : dtype;
    if (!std::ranges::all_of(std::array{p.q, p.k, p.v, p.out, given.new_k, given.new_v},
                             [&](const Strided& each) { return is_aligned(each, dtype); }) ||
        !is_aligned_or_absent(transform.q_norm, dtype) ||
        !is_aligned_or_absent(transform.k_norm, dtype) ||
        !is_aligned_or_absent(transform.cos_sin, table)) {
      return "needs one type throughout, and aligned rows";
    }
    if (p.k.batch != p.v.batch || p.k.head != p.v.head || p.k.row != p.v.row ||
        p.k.data == p.v.data || !has_short_offsets(given)) {
      return "needs two caches of one layout, and no tensor over 64 GiB";
    }
    if (p.q_rows > kMaxTokens || std::int64_t{p.q_rows} * packs_of(p) > kMostClusters) {
      return "takes at most 256 tokens, and 65,535 packs of heads";
    }
    return target.processors < kMaxSplits ? "needs an SM for each split" : "";
  }

  /// Each token reads all its keys. Their split is fixed before the lengths are known, so a share
  /// of the time that one long request would take alone counts too.
  [[nodiscard]] double cost(const AppendAttentionProblem& given,
                            const Target& target) const override {
    constexpr double kLaunchMicroseconds = 3;
    constexpr double kBytesPerMicrosecond = 3.0e6;
    constexpr double kBytesPerMicrosecondOfAWarp = 5.5e3;
    constexpr double kShareOfSkew = 0.05;
    const AttentionProblem& problem = given.attention;
    const double bytes = 4.0 * most_keys(problem) * problem.dim;  // Of one cluster.
    const double together = bytes * problem.q_rows * packs_of(problem) / kBytesPerMicrosecond;
    const double alone =
        bytes / make_params(given, target).partials() / kBytesPerMicrosecondOfAWarp;
    return kLaunchMicroseconds + std::max(together, alone) +
           (problem.batch > 1 ? kShareOfSkew * alone : 0);
  }

  void run(const AppendAttentionProblem& given, const Launch& launch) const override {
    const AttentionProblem& problem = given.attention;
    const Params params = make_params(given, launch.target);
    const int heads = min(params.group_size, kPackedHeads);
    launch_kernel(kernel_for(problem.q.dtype, problem.dim),
                  {.grid = dim3(params.splits(), problem.q_rows * params.packs.value()),
                   .threads = 32 * params.warps(),
                   .shared_bytes = params.warps() * heads * partial_pitch(problem.dim) * 4,
                   .cluster = params.splits(),
                   .spreads = true,
                   .pdl = true},
                  launch, params);
  }
};

}  // namespace
}  // namespace tilewright::cuda::decode

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AppendAttentionProblem>& list) {
  list.push_back(std::make_unique<decode::DecodeOperator>());
}

}  // namespace tilewright::cuda
