#include "ops/gemm/hopper/launch.h"

#include <cstdint>
#include <string>

#include "cuda/runtime.h"
#include "cuda/tensor_map.h"
#include "ops/gemm/hopper/cost.h"
#include "ops/gemm/hopper/operand.h"
#include "ops/gemm/hopper/plan.h"
#include "ops/gemm/hopper/shapes.h"

namespace tilewright::cuda::hopper_gemm {
namespace {

// The tile as the caller sees it, which swap-AB transposes.
int tile_rows(const Shape& shape) { return shape.swap_ab ? shape.columns : shape.rows; }
int tile_columns(const Shape& shape) { return shape.swap_ab ? shape.rows : shape.columns; }

/// Such as "hopper.m256n128", "hopper.m128n256.turned.pair" or "hopper.m128n128.pair.split4".
std::string name_of(const Shape& shape) {
  using std::to_string;
  std::string name = shape.tcgen05 ? "blackwell.m" : "hopper.m";
  name.append(to_string(tile_rows(shape))).append("n").append(to_string(tile_columns(shape)));
  if (shape.swap_ab) name += ".turned";
  if (shape.cluster > 1) name += ".pair";
  if (shape.splits > 1) name.append(".split").append(to_string(shape.splits));
  return name;
}

/// The stages of a full tile. Lower tiles leave room for more.
int stages_of(const Shape& shape) {
  const GemmProblem tile{.rows = shape.rows,
                         .columns = shape.columns,
                         .k = 1,
                         .a = {.row = 8, .dtype = DType::kBFloat16}};
  return make_plan(shape, tile,
                   {.sm = 90, .processors = shape.cluster, .shared_memory = 227 * 1024})
      .shared.stages;
}

/// Where things start in the workspace. The tile counter, or split-K's flags, come first.
struct Workspace {
  Workspace(const Plan& plan, const GemmProblem& problem)
      : partials(round_up<std::size_t>(problem.grouped
                                           ? sizeof(TileCounterWords)
                                           : plan.split_k_flags() * sizeof(std::uint64_t),
                                       256)),
        a(partials + (std::size_t{32} * 16 * plan.partial_vectors * plan.split_k_flags())),
        b(a + Operand::a(problem).copy_bytes()),
        end(b + Operand::b(problem).copy_bytes()) {}

  std::size_t partials, a, b, end;
};

CUtensorMap describe_output(const GemmProblem& problem) {
  const Matrix& out = problem.out;
  const int bytes = size_of(out.dtype);
  return make_tensor_map(
      reinterpret_cast<std::uintptr_t>(out.data), problem.columns,
      {{{.size = problem.rows, .stride = out.row * bytes, .box = kWarpRows},
        {},
        {.size = problem.grouped ? 1 : problem.batch, .stride = out.batch * bytes}}});
}

}  // namespace

PersistentOperator::PersistentOperator(const Shape& shape)
    : Operator({.name = name_of(shape),
                .backend = shape.tcgen05 ? Backend::kBlackwell : Backend::kHopper,
                .tile_rows = tile_rows(shape),
                .tile_columns = tile_columns(shape),
                .stages = stages_of(shape),
                .cluster = shape.cluster,
                .tile_depth = Config{}.block_k(),
                .band = shape.raster_height(),
                .splits = shape.splits,
                .never_run = shape.tcgen05,
                .features = shape.tcgen05 ? 0 : kAllFeatures}),
      shape_(shape) {}

double PersistentOperator::cost(const GemmProblem& given, const Target& target) const {
  const GemmProblem problem = as_computed(shape_, given);
  return hopper_gemm::cost(make_plan(shape_, problem, target), problem, target);
}

std::size_t PersistentOperator::workspace_size(const GemmProblem& given,
                                               const Target& target) const {
  const GemmProblem problem = as_computed(shape_, given);
  return Workspace(make_plan(shape_, problem, target), problem).end;
}

void PersistentOperator::run(const GemmProblem& given, const Launch& launch) const {
  const GemmProblem problem = as_computed(shape_, given);
  const Config config = config_for(shape_, problem);
  Params params{make_plan(shape_, problem, launch.target), problem};
  const Workspace workspace(params, problem);
  auto* base = static_cast<std::byte*>(launch.workspace);
  params.sources[kA] = Operand::a(problem).prepare(params.of_a, base + workspace.a, launch);
  params.sources[kB] = Operand::b(problem).prepare(params.of_b, base + workspace.b, launch);
  if (problem.packed()) {
    params.tables = narrow_gemm::describe_tables(problem, params.weights,
                                                 params.sources[kB].batched ? problem.batch : 1);
  }
  if (params.tma_store) params.out_map = describe_output(given);
  params.tile_counter = reinterpret_cast<TileCounterWords*>(base);
  params.flags = reinterpret_cast<std::uint64_t*>(base);
  params.token = fresh_token(params.flags, problem.grouped ? 1 : params.split_k_flags(), launch);
  params.partials = base + workspace.partials;

  launch_kernel(kernel_for(config),
                {.grid = dim3(params.workers * params.shape.cluster),
                 .threads = (128 * shape_.consumers()) + config.producer_threads(),
                 .shared_bytes = params.shared.bytes(),
                 .cluster = params.shape.cluster,
                 .spreads = params.spreads,
                 .pdl = true},
                launch, params);
}

}  // namespace tilewright::cuda::hopper_gemm
