#include "ops/attention/cpu/tile.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/floats.h"
#include "core/host_device.h"
#include "cpu/rows.h"

namespace tilewright::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr int kMinLanes = 4;
/// A narrow panel uses each key only a few times, so its KV blocks stay in the L1 cache.
constexpr int kNarrowKvBlockKeys = 32;

/// A long running sum loses more to rounding than a BLAS does, which shows in an fp32 result.
constexpr int kExactChunk = 32;
/// One head's keys may lie far apart, where the processor would not fetch ahead by itself.
constexpr int kPrefetchKeys = 16;

/// An odd number of cache lines, so that a column of a KV block spreads over all the cache's sets.
int padded(int dim) { return (ceil_div(dim, kMaxLanes) | 1) * kMaxLanes; }

/// Where each buffer starts in a thread's scratch memory.
struct ScratchLayout {
  explicit ScratchLayout(const AttentionProblem& problem) {
    const std::int64_t most_rows = std::int64_t{problem.q_rows} * problem.group_size();
    const std::size_t rows =
        min<std::int64_t>(round_up<std::int64_t>(most_rows, kMaxLanes), kMaxTileRows);
    const std::size_t kv_block = min(problem.kv_rows, kKvBlockKeys);
    sums = rows * padded(problem.dim);
    keys = sums + (rows * padded(problem.value_dim));
    values = keys + (kv_block * padded(problem.dim));
    scores = values + (kv_block * padded(problem.value_dim));
    bias = scores + (kv_block * kMaxPanelRows);
    end = bias + (kv_block * kMaxPanelRows);
  }

  std::size_t queries = 0, sums, keys, values, scores, bias, end;
};

/// Where a row of a panel lies in `queries` or `sums`.
struct PanelRow {
  PanelRow(const Panel& panel, float* matrix, int row, int dim)
      : data(matrix + (panel.narrow ? row * padded(dim) : row)),
        stride(panel.narrow ? 1 : panel.width) {}

  float& operator[](int column) const { return data[column * stride]; }

  float* data;
  std::ptrdiff_t stride;
};

class TileRunner {
 public:
  TileRunner(const AttentionProblem& problem, const AttentionKernels& kernels, const Tile& tile,
             float* scratch)
      : p_(problem),
        kernels_(kernels),
        tile_(tile),
        scratch_(scratch),
        layout_(problem),
        panel_rows_(kPanelVectors * kernels.lanes),
        narrow_(2 * std::int64_t{tile.request.q_len} * problem.group_size() <= kernels.lanes) {
    for (int row = 0; row < tile.rows; ++row) {
      const std::int64_t index = tile.first_row + row;
      queries_[row] = static_cast<int>(index / p_.group_size());
      heads_[row] = (tile.kv_head * p_.group_size()) + static_cast<int>(index % p_.group_size());
    }
    seen_ = keys_seen(0, tile.rows);
    // A small scale's power of two goes into Q, exactly, so q.k cannot overflow if the logit fits.
    const double scale = p_.scale * p_.q_scale.at(tile.batch, tile.kv_head) *
                         p_.k_scale.at(tile.batch, tile.kv_head);
    query_scale_ = scale == 0 ? 0 : std::ldexp(1.0F, clamp(std::ilogb(scale), -126, 0));
    logit_scale_ = scale == 0 ? 0 : static_cast<float>(scale / query_scale_);
  }

  void run() {
    const int panels = ceil_div(tile_.rows, panel_rows_);
    for (int i = 0; i < panels; ++i) start(panels_[i], i * panel_rows_);

    // KV blocks start at fixed keys, so the order of a row's sums does not depend on its tile.
    const int kv_block_keys = narrow_ ? kNarrowKvBlockKeys : kKvBlockKeys;
    for (int begin = seen_.begin; begin < seen_.end;) {
      const Range kv_block{.begin = begin,
                           .end = min(round_up(begin + 1, kv_block_keys), seen_.end)};
      gather(p_.k, p_.dim, kv_block, scratch_ + layout_.keys);
      gather(p_.v, p_.value_dim, kv_block, scratch_ + layout_.values);
      for (int i = 0; i < panels; ++i) step(panels_[i], i * panel_rows_, kv_block);
      begin = kv_block.end;
    }

    for (int i = 0; i < panels; ++i) finish(panels_[i], i * panel_rows_);
  }

 private:
  [[nodiscard]] int position(int row) const { return tile_.request.position(queries_[row]); }
  [[nodiscard]] Range band(int row) const {
    return p_.band.keys(position(row), tile_.request.kv_len);
  }

  /// Some row sees each key in this range. Memory outside it is never read.
  [[nodiscard]] Range keys_seen(int first_row, int rows) const {
    return {.begin = band(first_row).begin, .end = band(first_row + rows - 1).end};
  }

  [[nodiscard]] std::int64_t row_offset(const Strided& tensor, int row) const {
    return tensor.offset(tile_.batch, heads_[row], tile_.request.q_start + queries_[row]);
  }

  void start(Panel& panel, int first_row) {
    panel = {.rows = min(panel_rows_, tile_.rows - first_row), .narrow = narrow_};
    if (p_.q.dtype == DType::kFloat32) panel.chunk = kExactChunk;
    panel.width = round_up(panel.rows, kernels_.lanes);
    panel.queries = scratch_ + layout_.queries + (std::ptrdiff_t{first_row} * padded(p_.dim));
    panel.sums = scratch_ + layout_.sums + (std::ptrdiff_t{first_row} * padded(p_.value_dim));
    panel.maximum.fill(kHidden);
    std::fill_n(panel.queries, panel.width * padded(p_.dim), 0.0F);
    std::fill_n(panel.sums, panel.width * padded(p_.value_dim), 0.0F);

    for (int row = 0; row < panel.rows; ++row) {
      kernels_.read(row_of(p_.q, row_offset(p_.q, first_row + row), p_.dim), line_.data());
      const PanelRow query(panel, panel.queries, row, p_.dim);
      const float scale = query_scale_;
      for (int d = 0; d < p_.dim; ++d) query[d] = line_[d] * scale;
      if (const Strided& slopes = p_.alibi_slopes; slopes.data != nullptr) {
        panel.slope[row] = static_cast<float>(
            host::load(slopes, slopes.offset(tile_.batch, heads_[first_row + row])));
      }
    }
  }

  [[nodiscard]] Row key_row(const Strided& tensor, int dim, int key) const {
    if (p_.layout != KvLayout::kPaged) {
      return row_of(tensor, tensor.offset(tile_.batch, tile_.kv_head, tile_.request.kv_start + key),
                    dim);
    }
    const int page = p_.page(tile_.batch, key / p_.page_size);
    return row_of(tensor, tensor.offset(page, tile_.kv_head, key % p_.page_size), dim);
  }

  /// Converts a KV block of K or V to fp32. Nothing after this knows about pages, strides or types.
  void gather(const Strided& tensor, int dim, Range kv_block, float* to) const {
    const int whole_vectors = round_up(dim, kernels_.lanes);
    for (int key = kv_block.begin; key < kv_block.end; ++key, to += padded(dim)) {
      if (key + kPrefetchKeys < seen_.end) prefetch(key_row(tensor, dim, key + kPrefetchKeys));
      kernels_.read(key_row(tensor, dim, key), to);
      std::fill(to + dim, to + whole_vectors, 0.0F);
    }
  }

  /// The first key that has a column in the dense or the tree mask.
  [[nodiscard]] int first_masked_key() const {
    if (p_.mask.data != nullptr) return 0;
    return p_.tree_mask.data != nullptr ? tile_.request.position(0) : kMaxLength;
  }

  MaskEffect gather_mask(const Panel& panel, int first_row, Range keys) const {
    const Strided& mask = p_.mask.data != nullptr ? p_.mask : p_.tree_mask;
    const int first_column = max(keys.begin - first_masked_key(), 0);
    const int unmasked = max(first_masked_key() - keys.begin, 0);
    float* rows = scratch_ + layout_.scores;  // Free until the next GEMM.
    for (int row = 0; row < panel.rows; ++row) {
      const std::int64_t offset = row_offset(mask, first_row + row) + (first_column * mask.column);
      float* biases = std::fill_n(rows + (std::ptrdiff_t{row} * keys.size()), unmasked, 0.0F);
      kernels_.read(row_of(mask, offset, keys.size() - unmasked), biases);
    }
    return kernels_.arrange_mask(panel, rows, keys.size(), scratch_ + layout_.bias);
  }

  void step(Panel& panel, int first_row, Range kv_block) {
    const Range seen = keys_seen(first_row, panel.rows);
    const Range keys{.begin = max(seen.begin, kv_block.begin), .end = min(seen.end, kv_block.end)};
    if (keys.size() == 0) return;
    const float* bias = nullptr;
    if (keys.end > first_masked_key()) {
      const MaskEffect effect = gather_mask(panel, first_row, keys);
      if (effect == MaskEffect::kHidesAll) return;
      if (effect == MaskEffect::kMixed) bias = scratch_ + layout_.bias;
    }

    const Logits logits{
        .scale = logit_scale_,
        .softcap = p_.softcap,
        .alibi = p_.alibi_slopes.data != nullptr,
        .banded =
            band(first_row + panel.rows - 1).begin > keys.begin || band(first_row).end < keys.end,
        .bias = bias,
    };
    if (logits.alibi || logits.banded) {
      for (int row = 0; row < panel.rows; ++row) {
        const Range own = band(first_row + row);
        panel.position[row] = static_cast<float>(position(first_row + row) - keys.begin);
        panel.first_key[row] = static_cast<float>(own.begin - keys.begin);
        panel.end_key[row] = static_cast<float>(max(own.end, 0) - keys.begin);
      }
    }

    const auto part = [&](std::size_t buffer, int dim) {
      const std::ptrdiff_t skipped = keys.begin - kv_block.begin;
      return KvBlock{.data = scratch_ + buffer + (skipped * padded(dim)),
                     .stride = padded(dim),
                     .keys = keys.size(),
                     .dim = dim};
    };
    float* scores = scratch_ + layout_.scores;
    kernels_.score(panel, part(layout_.keys, p_.dim), scores);
    kernels_.softmax(panel, logits, keys.size(), scores);
    kernels_.accumulate(panel, part(layout_.values, p_.value_dim), scores);
  }

  void finish(const Panel& panel, int first_row) {
    const double scale = double{p_.v_scale.at(tile_.batch, tile_.kv_head)} /
                         p_.out_scale.at(tile_.batch, tile_.kv_head);
    for (int row = 0; row < panel.rows; ++row) {
      const double sink = p_.sinks.data != nullptr
                              ? host::load(p_.sinks, p_.sinks.offset(0, heads_[first_row + row]))
                              : -std::numeric_limits<double>::infinity();
      double lse = sink;
      float factor = 0;
      if (panel.total[row] != 0) {
        const double maximum = max<double>(panel.maximum[row], sink);
        const double rescale = std::exp(panel.maximum[row] - maximum);
        const double total = (panel.total[row] * rescale) + std::exp(sink - maximum);
        lse = maximum + std::log(total);
        factor = static_cast<float>(scale * rescale / total);
      }

      const PanelRow sums(panel, panel.sums, row, p_.value_dim);
      for (int d = 0; d < p_.value_dim; ++d) line_[d] = sums[d] * factor;
      kernels_.write(line_.data(),
                     row_of(p_.out, row_offset(p_.out, first_row + row), p_.value_dim));
      if (p_.lse.data != nullptr) host::store(p_.lse, row_offset(p_.lse, first_row + row), lse);
    }
  }

  const AttentionProblem& p_;
  const AttentionKernels& kernels_;
  const Tile& tile_;
  float* scratch_;
  ScratchLayout layout_;
  int panel_rows_;
  bool narrow_;
  Range seen_;
  float query_scale_, logit_scale_;
  std::array<int, kMaxTileRows> queries_, heads_;
  std::array<Panel, kMaxTileRows / (kPanelVectors * kMinLanes)> panels_;
  std::array<float, kMaxDim> line_;
};

}  // namespace

std::size_t scratch_floats(const AttentionProblem& problem) { return ScratchLayout(problem).end; }

void attend(const AttentionProblem& problem, const AttentionKernels& kernels, const Tile& tile,
            float* scratch) {
  TileRunner(problem, kernels, tile, scratch).run();
}

}  // namespace tilewright::cpu
