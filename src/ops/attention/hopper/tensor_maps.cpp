// Describes Q, K, V and the output to TMA.
#include <algorithm>
#include <cstdint>

#include "cuda/tensor_map.h"
#include "ops/attention/hopper/operator.h"
#include "ops/attention/hopper/schedule.h"

namespace tilewright::cuda::hopper {
namespace {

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
  const int bytes = size_of(tensor.dtype);
  const TensorMapAxis heads{
      .size = problem.heads, .stride = tensor.head * bytes, .box = std::min(pack, box_rows)};
  return make_tensor_map(reinterpret_cast<std::uintptr_t>(tensor.data), columns * bytes / 2,
                         {heads, axes.rows, axes.requests, axes.wrap});
}

CUtensorMap key_map(const Config& config, const AttentionProblem& problem, const Strided& tensor,
                    int columns, int box_keys) {
  const bool paged = problem.layout == KvLayout::kPaged;
  RowAxes axes(tensor, paged ? problem.page_size : problem.kv_rows,
               paged ? problem.pages : problem.batch,
               problem.layout == KvLayout::kPacked && config.transport == Transport::kTma);
  axes.rows.box = box_keys;
  const int bytes = size_of(tensor.dtype);
  const TensorMapAxis heads{.size = problem.kv_heads, .stride = tensor.head * bytes};
  return make_tensor_map(reinterpret_cast<std::uintptr_t>(tensor.data), columns * bytes / 2,
                         {axes.rows, heads, axes.requests, axes.wrap},
                         /*fetched_bytes=*/paged && columns * bytes >= 256 ? 256 : 128,
                         /*element_bytes=*/2, {.bytes = config.loads_half_panels() ? 64 : 128});
}

}  // namespace

void describe_tensors(const Config& config, Params& params) {
  const AttentionProblem& problem = params.problem;
  const int pack = params.tiling.pack.value();
  const auto forms_boxes = [pack](int rows) { return rows % pack == 0 || pack % rows == 0; };
  params.boxed_queries = forms_boxes(config.warpgroup_rows());
  params.boxed_output =
      forms_boxes(16) && size_of(problem.out.dtype) == 2 && config.staged_columns > 0;
  params.page_size = Divisor(std::max(problem.page_size, 1));
  params.box_keys = box_keys_of(config, problem) / config.cluster;

  if (params.boxed_queries)
    params.q = query_map(problem, problem.q, problem.dim, pack, config.warpgroup_rows());
  if (params.boxed_output)
    params.out = query_map(problem, problem.out, problem.value_dim, pack, 16);
  if (params.box_keys == 0) return;
  params.k = key_map(config, problem, problem.k, problem.dim, params.box_keys);
  params.v = key_map(config, problem, problem.v, problem.value_dim, params.box_keys);
}

}  // namespace tilewright::cuda::hopper
