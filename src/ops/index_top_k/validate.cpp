// The rules for the arguments of index_top_k.
#include <algorithm>
#include <array>
#include <cstdint>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/index_top_k/op.h"

namespace tilewright {
namespace {

using enum DType;

void add_requests(IndexProblem& problem, const Call& call, const IndexTopKArguments& arguments,
                  int page_size) {
  const Argument starts = call.input("cu_seqlens_q", arguments.cu_seqlens_q);
  if (starts.rank() != 1 || starts.size(0) == 0) {
    reject("cu_seqlens_q has shape ", shape_of(starts.view()),
           ", but must have shape [B+1]: each request's start, then the last one's end");
  }
  problem.requests = starts.size(0) - 1;
  problem.cu_seqlens_q = starts.indices();

  const Argument visible = call.input("visible", arguments.visible);
  visible.require_shape({problem.queries}, "[T]");
  problem.visible = visible.indices();

  const Argument table = call.input("block_table", arguments.block_table);
  table.require_rank(2, "[B,max_pages]");
  table.require_shape({problem.requests, table.size(1)}, "[B,max_pages]");
  problem.block_table = table.indices();
  problem.most_keys =
      static_cast<int>(std::min<std::int64_t>(std::int64_t{table.size(1)} * page_size, kMaxLength));
}

void check_request(const IndexProblem& problem, int request) {
  const Range queries = problem.boundaries().rows_of(request + 1);
  int keys = 0;
  for (int query = queries.begin; query < queries.end; ++query) {
    if (problem.keys_of(query) < 0) {
      reject("visible[", query, "] is ", problem.visible.at(query), ", but must be from 0 to the ",
             problem.most_keys, " keys that a row of block_table spans");
    }
    keys = std::max(keys, problem.keys_of(query));
  }
  for (int column = 0; column < ceil_div(keys, problem.cache.page_size.value()); ++column) {
    if (problem.page(request, column) < 0) {
      reject("block_table[", request, ", ", column, "] is ",
             problem.block_table.at(request, column), ", but must name one of the cache's ",
             problem.cache.pages, " pages");
    }
  }
}

}  // namespace

IndexProblem validate(const IndexTopKArguments& arguments, Purpose purpose) {
  Call call("q", arguments.q, purpose);
  const Argument& q = call.first();
  q.require_rank(3, "[T,Hi,D]");
  q.require_type(std::array{kFloat16, kBFloat16, kFloat32, kFloat8E4M3});
  static_cast<void>(q.head_dim(kMaxIndexDim));
  if (q.size(1) < 1 || q.size(1) > kMaxIndexHeads) {
    reject("q has ", q.size(1), " heads, but must have from 1 to ", kMaxIndexHeads);
  }
  if (arguments.top_k < 1 || arguments.top_k > kMaxTopK) {
    reject("top_k is ", arguments.top_k, ", but must be from 1 to ", kMaxTopK);
  }
  if (arguments.layout != CacheLayout::kPlain && arguments.layout != CacheLayout::kIndexer) {
    reject("layout must be \"indexer\", or left out for a k_cache in q's type");
  }

  IndexProblem problem{.queries = q.size(0),
                       .heads = q.size(1),
                       .top_k = static_cast<int>(arguments.top_k),
                       .q = q.strided(kPackedAxes),
                       .fast_accum = arguments.fast_accum};
  const Argument positions = call.output("positions", arguments.positions);
  positions.require_shape({problem.queries, problem.top_k}, "[T,top_k]");
  positions.require_type(std::array{kInt32});
  problem.positions = positions.matrix();

  const Argument cache = call.input("k_cache", arguments.k_cache);
  problem.cache = validate_key_cache(cache, arguments.layout, q);
  if (problem.cache.is_plain()) cache.require_type_of(q);

  const Argument weights = call.input("weights", arguments.weights);
  weights.require_shape({problem.queries, problem.heads}, "[T,Hi]");
  weights.require_type(kComputeTypes);
  problem.weights = weights.matrix();
  add_requests(problem, call, arguments, cache.size(1));
  return problem;
}

void check_index_values(const IndexProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  IndexProblem host = problem;
  host.cu_seqlens_q = scope.on_host(problem.cu_seqlens_q, problem.requests + 1);
  host.boundaries().check("cu_seqlens_q", "q");
  host.visible = scope.on_host(problem.visible, problem.queries);
  host.block_table = scope.on_host(problem.block_table, problem.requests,
                                   ceil_div(problem.most_keys, problem.cache.page_size.value()));
  for (int request = 0; request < problem.requests; ++request) check_request(host, request);
}

}  // namespace tilewright
