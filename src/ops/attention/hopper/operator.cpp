// Launches a Hopper or Blackwell attention kernel and, under split-KV, the combine kernel after it.
#include "ops/attention/hopper/operator.h"

#include <cstddef>
#include <numbers>
#include <string>

#include "cuda/runtime.h"
#include "ops/attention/hopper/schedule.h"
#include "ops/attention/schedule/combine.h"

namespace tilewright::cuda::hopper {
namespace {

/// Such as "hopper.d128.m256n128" or "hopper.rows.d192v128.m128n128.shaped".
std::string name_of(const Config& config) {
  using std::to_string;
  std::string name = config.tcgen05 ? "blackwell." : "hopper.";
  if (config.transport == Transport::kPaged) name += "rows.";
  if (config.reads_float8()) name += config.widens() ? "fp8." : "e4m3.";
  name.append("d").append(to_string(config.dim));
  if (config.value_dim != config.dim) name.append("v").append(to_string(config.value_dim));
  name.append(".m").append(to_string(config.rows())).append("n").append(to_string(config.keys));
  if (config.values_in_keys) name += ".mla";
  if (config.shapes_logits) name += ".shaped";
  if (config.masks == Masks::kBool) name += ".bool";
  return name;
}

class PersistentOperator final : public Operator<AttentionProblem> {
 public:
  explicit PersistentOperator(const Kernel& kernel)
      : Operator({.name = name_of(kernel.config),
                  .backend = kernel.config.tcgen05 ? Backend::kBlackwell : Backend::kHopper,
                  .tile_rows = kernel.config.rows(),
                  .tile_columns = kernel.config.keys,
                  .stages = kernel.config.stages,
                  .cluster = kernel.config.cluster,
                  .never_run = kernel.config.tcgen05}),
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
    return mask_rows_start(schedule_of(kernel_.config, problem, target), problem) +
           mask_rows_of(problem).bytes();
  }

  void run(const AttentionProblem& problem, const Launch& launch) const override {
    const Config& config = kernel_.config;
    const auto schedule = schedule_of(config, problem, launch.target);
    Params params = make_params(config, problem, schedule, launch);
    params.mask_rows = mask_rows_of(problem);
    if (params.mask_rows.count > 0) {
      params.mask_rows.lay_out(static_cast<std::byte*>(launch.workspace) +
                               mask_rows_start(schedule, problem));
      schedule::sum_up_mask(problem, params.mask_rows, launch);
    }

    launch_kernel(problem.q.dtype == DType::kFloat16 ? kernel_.for_half : kernel_.for_bfloat16,
                  {.grid = dim3(schedule.workers * config.cluster),
                   .threads = config.threads(),
                   .shared_bytes = kernel_.shared_bytes,
                   .cluster = config.cluster,
                   .pdl = true},
                  launch, params);
    if (schedule.partials.rows > 0) schedule::combine_splits(params, launch);
  }

 private:
  static std::size_t mask_rows_start(const schedule::Schedule& schedule,
                                     const AttentionProblem& problem) {
    return round_up(schedule.workspace_bytes(problem), alignof(schedule::Stretches));
  }

  [[nodiscard]] schedule::MaskRows mask_rows_of(const AttentionProblem& problem) const {
    return kernel_.config.sums_up_masks() ? schedule::MaskRows(problem) : schedule::MaskRows();
  }

  Kernel kernel_;
};

}  // namespace

Params make_params(const Config& config, const AttentionProblem& problem,
                   const schedule::Schedule& schedule, const Launch& launch) {
  Params params{schedule.job(problem, launch.workspace)};
  params.scale = static_cast<float>(problem.scale);
  params.scale_log2 = static_cast<float>(problem.scale * std::numbers::log2e);
  params.biased = problem.alibi_slopes.data != nullptr ||
                  (problem.tree_mask.data != nullptr && problem.tree_mask.dtype != DType::kBool);
  params.planned = schedule.planned;
  params.dynamic = schedule.dynamic;
  params.is_short = schedule.is_short;
  if (params.dynamic) params.token = fresh_token(&params.plan->tile_counter.open, 1, launch);
  params.order = schedule.order;
  describe_tensors(config, params);
  return params;
}

void add_operator(OperatorList<AttentionProblem>& list, const Kernel& kernel) {
  list.push_back(std::make_unique<PersistentOperator>(kernel));
}

}  // namespace tilewright::cuda::hopper
