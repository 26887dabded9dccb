// Launches a Hopper attention kernel: its schedule, its workspace and its tensor maps.
#include "cuda/attention/hopper/operator.h"

#include <algorithm>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <string>

#include "cuda/attention/hopper/splitting.h"
#include "cuda/attention/operators.h"
#include "cuda/attention/planning/planning.h"
#include "cuda/runtime.h"
#include "cuda/tensor_map.h"

namespace tilewright::cuda::hopper {
namespace {

/// Such as "hopper.d128.m256n128" or "hopper.rows.d192v128.m128n128.shaped".
std::string name_of(const Config& config) {
  using std::to_string;
  std::string name = "hopper.";
  if (config.transport != Transport::kBoxes) name += config.widens() ? "fp8." : "rows.";
  name.append("d").append(to_string(config.dim));
  if (config.value_dim != config.dim) name.append("v").append(to_string(config.value_dim));
  name.append(".m").append(to_string(config.rows())).append("n").append(to_string(config.keys));
  if (config.values_in_keys) name += ".mla";
  if (config.shapes_logits) name += ".shaped";
  return name;
}

/// The keys in one TMA box of a row kernel: a power of two that tiles the pages, or 0 if that
/// would be less than the eight rows over which the swizzle repeats.
int box_keys_of(const Config& config, const AttentionProblem& problem) {
  if (problem.layout != KvLayout::kPaged) return config.keys;
  const int keys = std::gcd(problem.page_size, config.keys);
  return keys >= 8 ? keys : 0;
}

Tiling tiling_of(const Config& config, const AttentionProblem& problem) {
  const int pack = pack_of(config, problem);
  const bool paged = problem.layout == KvLayout::kPaged;
  return {.rows = Divisor(config.rows()),
          .keys = Divisor(config.keys),
          .pack = Divisor(pack),
          .groups = Divisor(problem.heads / pack),
          .groups_per_kv_head = Divisor(problem.group_size() / pack),
          .key_alignment = paged ? std::max(box_keys_of(config, problem), 1) : 1,
          .band = problem.band};
}

/// The room for partial results. Under batch_invariant a request's split is fixed, so it is enough
/// for any lengths. Otherwise it is bounded, and the planner splits no more finely than it allows.
Partials room_for_partials(const Config& config, const AttentionProblem& problem,
                           const Tiling& tiling, int workers) {
  constexpr int kMostBytes = 56 << 20;
  if (config.transport == Transport::kBoxes) return {};
  const bool dense = problem.layout == KvLayout::kDense;
  const std::int64_t queries = std::int64_t{problem.q_rows} * (dense ? problem.batch : 1);
  const int blocks =
      tiling.blocks_over(tiling.most_keys({.q_len = problem.q_rows, .kv_len = problem.kv_rows}));
  const auto rows_for = [&](std::int64_t split_queries, int shares, int most) {
    if (shares < 2) return 0;
    const std::int64_t rows = std::min<std::int64_t>(split_queries * problem.heads, most);
    return static_cast<int>(std::min<std::int64_t>(rows * shares, most));
  };

  if (problem.batch_invariant) {
    const int longest_decode = kStripRows / tiling.pack;
    if (dense && problem.q_rows > longest_decode) return {};
    return {.rows = rows_for(std::min(queries, std::int64_t{problem.batch} * longest_decode),
                             Splitting::invariant(tiling, workers).shares(blocks, true),
                             kMostPartialRows)};
  }
  const int row_bytes = (problem.value_dim + 2) * static_cast<int>(sizeof(float));
  const int fine_rounds =
      std::clamp(kMostBytes / (workers * kStripRows * row_bytes), 1, Splitting::kFineRounds);
  return {.rows = rows_for(queries, blocks / Splitting::kLeastDecodeBlocks,
                           Splitting::most_partial_rows(workers, fine_rounds, config.rows())),
          .fine_rounds = fine_rounds};
}

/// How a launch finds its work.
struct Schedule {
  Tiling tiling;
  int workers = 0;
  bool planned = false;
  bool claims = false;  ///< Workers take items from a counter.
  TileOrder order;
  Partials partials;

  Schedule(const Config& config, const AttentionProblem& problem, const Target& target)
      : tiling(tiling_of(config, problem)),
        workers(target.processors / config.cluster),
        planned(problem.layout != KvLayout::kDense || config.transport != Transport::kBoxes),
        partials(room_for_partials(config, problem, tiling, workers)) {
    if (planned) {
      // With no more tiles than workers, splitting evens them out, and they can simply be dealt.
      claims = most_tiles(problem) > workers || problem.batch > kPlannerThreads || (problem.batch_invariant && problem.batch > 1);
      return;
    }
    order = {.tiles = tiling.tiles_of(problem.request(0)),
             .groups = problem.batch * tiling.groups.value()};
    const int tiles = order.tiles * order.groups;
    workers = std::min(workers, tiles);
    const bool all_alike = order.tiles == 1 || (problem.band.right >= problem.q_rows &&
                                                problem.band.left >= problem.kv_rows);
    if (all_alike) return;
    // A few rounds are balanced by sorting them all, which saves the launch that resets a counter.
    claims = tiles > 2 * kSortedRounds * workers;
    order.sorted_groups = claims ? ceil_div(kSortedRounds * workers, order.tiles) : order.groups;
  }

  /// Whatever the lengths are: at worst, each request's last tile is as empty as can be.
  [[nodiscard]] std::int64_t most_tiles(const AttentionProblem& problem) const {
    const std::int64_t requests = problem.batch;
    const std::int64_t queries = problem.q_rows * (problem.layout == KvLayout::kDense ? requests : 1);
    const std::int64_t pack = tiling.pack.value();
    const std::int64_t rows = tiling.rows.value();
    return tiling.groups.value() * (((queries * pack) + (std::min(requests, queries) * (rows - std::gcd(pack, rows)))) / rows);
  }

  [[nodiscard]] std::size_t plan_bytes(const AttentionProblem& problem) const {
    return planned || claims ? Plan::bytes(planned ? problem.batch : 0) : 0;
  }
  [[nodiscard]] std::size_t partial_bytes(int floats_in_a_row) const {
    return sizeof(float) * partials.rows * floats_in_a_row;
  }
};

/// A tensor's rows and requests as TMA axes. kPackedRowAxis explains the form that clips requests.
struct RowAxes {
  TensorMapAxis rows, requests, wrap;

  RowAxes(const Strided& tensor, int row_count, int request_count, bool clips_requests)
      : rows{.size = row_count, .stride = tensor.row * size_of(tensor.dtype)},
        requests{.size = request_count, .stride = tensor.batch * size_of(tensor.dtype)} {
    if (!clips_requests) return;
    rows.size = kPackedRowAxis;
    requests = {.size = row_count + 1, .stride = rows.stride};
    wrap = {.size = kPackedRowAxis + 1, .stride = kWrapBytes - rows.stride};
  }
};

CUtensorMap query_map(const AttentionProblem& problem, const Strided& tensor, int columns, int pack,
                      int box_rows) {
  RowAxes axes(tensor, problem.q_rows, problem.batch, problem.layout != KvLayout::kDense);
  axes.rows.box = ceil_div(box_rows, pack);
  const TensorMapAxis heads{.size = problem.heads, .stride = tensor.head * 2, .box = std::min(pack, box_rows)};
  return make_tensor_map(reinterpret_cast<std::uintptr_t>(tensor.data), columns,
                         {heads, axes.rows, axes.requests, axes.wrap});
}

CUtensorMap key_map(const Config& config, const AttentionProblem& problem, const Strided& tensor,
                    int columns, int box_keys) {
  const bool paged = problem.layout == KvLayout::kPaged;
  RowAxes axes(tensor, paged ? problem.page_size : problem.kv_rows,
               paged ? problem.pages : problem.batch,
               problem.layout == KvLayout::kPacked && config.transport == Transport::kBoxes);
  axes.rows.box = box_keys;
  const int bytes = size_of(tensor.dtype);
  const TensorMapAxis heads{.size = problem.kv_heads, .stride = tensor.head * bytes};
  return make_tensor_map(reinterpret_cast<std::uintptr_t>(tensor.data), columns * bytes / 2,
                         {axes.rows, heads, axes.requests, axes.wrap},
                         paged ? 256 : 128);
}

void describe_tensors(const Config& config, Params& params) {
  const AttentionProblem& problem = params.problem;
  const int pack = params.tiling.pack.value();
  if (config.transport == Transport::kBoxes) {
    params.boxed_queries = true;
    params.out = query_map(problem, problem.out, problem.value_dim, pack, 16);
    params.box_keys = config.keys / config.cluster;
  } else {
    params.page_size = Divisor(std::max(problem.page_size, 1));
    params.box_keys = box_keys_of(config, problem);
    params.boxed_queries = size_of(problem.q.dtype) == 2 && (kStripRows % pack == 0 || pack % kStripRows == 0);
  }
  if (params.boxed_queries) params.q = query_map(problem, problem.q, problem.dim, pack, kStripRows);
  if (params.box_keys == 0) return;
  params.k = key_map(config, problem, problem.k, problem.dim, params.box_keys);
  params.v = key_map(config, problem, problem.v, problem.value_dim, params.box_keys);
}

class HopperOperator final : public Operator<AttentionProblem> {
 public:
  explicit HopperOperator(const Kernel& kernel)
      : Operator({.name = name_of(kernel.config),
                  .backend = Backend::kHopper,
                  .tile_rows = kernel.config.rows(),
                  .tile_columns = kernel.config.keys,
                  .stages = kernel.config.stages,
                  .cluster = kernel.config.cluster}),
        kernel_(kernel) {}

  [[nodiscard]] std::string_view refusal(const AttentionProblem& problem,
                                         const Target& target) const override {
    return hopper::refusal(kernel_.config, problem, target);
  }

  [[nodiscard]] double cost(const AttentionProblem& problem, const Target& target) const override {
    return hopper::cost(kernel_, problem, target);
  }

  [[nodiscard]] std::size_t workspace_size(const AttentionProblem& problem,
                                           const Target& target) const override {
    const Schedule schedule(kernel_.config, problem, target);
    return schedule.plan_bytes(problem) + schedule.partial_bytes(problem.value_dim + 2);
  }

  void run(const AttentionProblem& problem, const Launch& launch) const override {
    const Config& config = kernel_.config;
    const Schedule schedule(config, problem, launch.target);
    auto* workspace = static_cast<std::byte*>(launch.workspace);
    std::byte* values = workspace + schedule.plan_bytes(problem);
    std::byte* denominators = values + schedule.partial_bytes(problem.value_dim);

    Params params{{.problem = problem,
                   .tiling = schedule.tiling,
                   .workers = schedule.workers,
                   .plan = reinterpret_cast<Plan*>(workspace),
                   .partials = {.values = reinterpret_cast<float*>(values),
                                .denominators = reinterpret_cast<Denominator*>(denominators),
                                .rows = schedule.partials.rows,
 .fine_rounds = schedule.partials.fine_rounds}}};
    params.scale = static_cast<float>(problem.scale);
    params.scale_log2 = static_cast<float>(problem.scale * std::numbers::log2e);
    params.shaped = needs_shaping(problem);
    params.planned = schedule.planned;
    params.claims = schedule.claims;
    params.order = schedule.order;
    describe_tensors(config, params);

    if (schedule.claims) planning::reset_counter(params.plan, launch);
    launch_kernel(problem.q.dtype == DType::kFloat16 ? kernel_.for_half : kernel_.for_bfloat16,
                  {.grid = dim3(schedule.workers * config.cluster),
                   .threads = config.threads(),
                   .shared_bytes = kernel_.shared_bytes,
                   .cluster = config.cluster,
                   .starts_early = true},
                  launch, params);
    if (schedule.partials.rows > 0) planning::merge_shares(params, launch);
  }

 private:
  Kernel kernel_;
};

}  // namespace

void add_operator(OperatorList<AttentionProblem>& list, const Kernel& kernel) {
  list.push_back(std::make_unique<HopperOperator>(kernel));
}

}  // namespace tilewright::cuda::hopper

namespace tilewright::cuda {

void add_hopper_operators(OperatorList<AttentionProblem>& list) {
  hopper::add_box_kernels(list);
  hopper::add_shaped_box_kernels(list);
  hopper::add_row_kernels(list);
  hopper::add_shaped_row_kernels(list);
}

}  // namespace tilewright::cuda
