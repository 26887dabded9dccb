// Which problems the fused decode kernel takes, how it splits their keys, and its launch.
#include <algorithm>
#include <cstdint>
#include <memory>

#include "cuda/knob.h"
#include "cuda/runtime.h"
#include "ops/append_attention/hopper/kernel.cuh"
#include "ops/append_attention/op.h"

namespace tilewright::cuda::decode {
namespace {

constexpr int kMostClusters = 65535;  ///< Along the grid's second axis.

/// Its rows are contiguous, and start at multiples of 16 bytes.
bool is_aligned(const void* data, std::int64_t column, std::initializer_list<std::int64_t> strides) {
  return column == 1 && reinterpret_cast<std::uintptr_t>(data) % 16 == 0 &&
         std::ranges::all_of(strides, [](std::int64_t n) { return n >= 0 && n % kChunkSize == 0; });
}
bool is_aligned(const Strided& tensor, DType dtype) {
  return tensor.dtype == dtype &&
         is_aligned(tensor.data, tensor.column, {tensor.batch, tensor.head, tensor.row});
}
bool is_aligned_or_absent(const Matrix& matrix, DType dtype) {
  return matrix.data == nullptr ||
         (matrix.dtype == dtype && is_aligned(matrix.data, matrix.column, {matrix.row}));
}

Rows rows_of(const Strided& tensor) {
  const auto chunks = [](std::int64_t n) { return static_cast<std::uint32_t>(n / kChunkSize); };
  return {tensor.data, chunks(tensor.batch), chunks(tensor.head), chunks(tensor.row)};
}

Words words_of(const Indices& indices) {
  const auto words = [&](std::int64_t n) { return static_cast<std::uint32_t>(indices.wide ? 2 * n : n); };
  return {static_cast<const std::int32_t*>(indices.data), words(indices.row), words(indices.column), indices.wide};
}

/// Whether Rows and Words can reach all of each tensor.
bool has_short_offsets(const AppendAttentionProblem& given) {
  const AttentionProblem& p = given.attention;
  const auto fits = [](std::int64_t offset) { return offset >= 0 && offset < kNoSlot; };
  const auto rows_fit = [&](const Strided& tensor, int pages, int heads, int rows) {
    return fits(tensor.offset(pages - 1, heads - 1, rows - 1, p.dim) / kChunkSize);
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
         fits(transform.cos_sin.row * transform.table_rows / kChunkSize);
}

int packs_of(const AttentionProblem& problem) {
  return problem.kv_heads * ceil_div(problem.group_size(), kPackedHeads);
}

/// Lengths are on the device, so the host knows only this bound.
int most_keys(const AttentionProblem& problem) {
  return static_cast<int>(std::min(1.0 * problem.kv_rows, 1.0 + problem.band.left + problem.band.right));
}

/// Eight warps keep an SM's share of memory busy. Tokens get as many as there are to go round.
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
  params.table_row = static_cast<std::uint32_t>(given.transform.cos_sin.row / kChunkSize);
  params.group_size = problem.group_size();
  params.packs = Divisor(packs_of(problem));
  params.packs_per_kv_head = Divisor(packs_of(problem) / problem.kv_heads);
  params.page_size = Divisor(problem.page_size);
  params.scale = static_cast<float>(problem.scale);

  const int clusters = problem.q_rows * packs_of(problem);
  const int room = target.processors * (problem.dim <= 64 ? knob("A_ROOM64", 16) : knob("A_ROOM", 8));
  const int wanted = min(room / clusters, 2 * ceil_div(most_keys(problem), kBlockKeys));
  int shift = 2;
  while (2 << shift <= min(wanted, kMaxWarps * kMaxSplits)) ++shift;
  params.warp_shift = min(shift, max(knob("A_WARP", 3), shift - 3));
  params.split_shift = shift - params.warp_shift;

  const double round_bytes = 4.0 * clusters * params.partials() * kBlockKeys * problem.dim;
  params.early_blocks = static_cast<int>(knob("A_MB", 8) * 1e6 / round_bytes + 0.5);
  params.handoff_blocks = max(1, static_cast<int>(knob("A_LEAD", 8) * 1e6 / round_bytes + 0.5));
  params.k_trigger = knob("A_TRIGGER", 0);
  return params;
}

template <class Element>
auto kernel_for(int dim) {
  if (dim == 64) return decode_kernel<Element, 64>;
  return dim == 128 ? decode_kernel<Element, 128> : decode_kernel<Element, 256>;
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
    if (transform.pairs > 0 && (transform.interleaved || transform.pairs % kChunkSize != 0)) {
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
    if (std::int64_t{p.q_rows} * packs_of(p) > kMostClusters) return "takes too few tokens";
    return target.processors < kMaxSplits ? "needs an SM for each split" : "";
  }

  /// Each token reads all its keys. Their split is fixed before the lengths are known, so a share
  /// of the time that one long request would take alone counts too.
  [[nodiscard]] double cost(const AppendAttentionProblem& given,
                            const Target& target) const override {
    constexpr double kLaunchMicroseconds = 3;
    constexpr double kBytesPerMicrosecond = 3.0e6;
    constexpr double kBlockMicroseconds = 0.8;
    constexpr double kShareOfSkew = 0.1;
    const AttentionProblem& problem = given.attention;
    const Params params = make_params(given, target);
    const double keys = most_keys(problem);
    const double bytes = 4 * keys * problem.dim * problem.q_rows * packs_of(problem);
    const double alone = keys / kBlockKeys / params.partials() * kBlockMicroseconds;
    return kLaunchMicroseconds + std::max(bytes / kBytesPerMicrosecond, alone) +
           (problem.batch > 1 ? kShareOfSkew * alone : 0);
  }

  void run(const AppendAttentionProblem& given, const Launch& launch) const override {
    const AttentionProblem& problem = given.attention;
    const Params params = make_params(given, launch.target);
    const int heads = min(problem.group_size(), kPackedHeads);
    launch_kernel(problem.q.dtype == DType::kFloat16 ? kernel_for<Half>(problem.dim)
                                                     : kernel_for<BFloat16>(problem.dim),
                  {.grid = dim3(params.splits(), problem.q_rows * packs_of(problem)),
                   .threads = 32 * params.warps(),
                   .shared_bytes = params.warps() * heads * problem.dim * 4,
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
