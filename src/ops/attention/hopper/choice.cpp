// Which problems a Hopper attention kernel takes, and how long it would need.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuda/tensor_map.h"
#include "ops/attention/hopper/operator.h"
#include "ops/attention/hopper/schedule.h"

namespace tilewright::cuda::hopper {
namespace {

bool values_are_keys(const AttentionProblem& problem) {
  const Strided& k = problem.k;
  const Strided& v = problem.v;
  return k.data == v.data && k.batch == v.batch && k.head == v.head && k.row == v.row &&
         problem.value_dim <= problem.dim;
}

/// The sizes of a typical request. Lengths on the device are unknown, so they are taken as equal.
struct Typical {
  double queries, keys;
};

Typical typical_request(const AttentionProblem& problem) {
  const double requests = problem.batch;
  return {.queries = problem.q_rows / (problem.layout == KvLayout::kDense ? 1 : requests),
          .keys = problem.kv_rows / (problem.layout == KvLayout::kPacked ? requests : 1)};
}

}  // namespace

bool is_aligned(const Strided& tensor, int columns) {
  const std::int64_t bytes = size_of(tensor.dtype);
  return tensor.column == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0 &&
         tma_accepts(columns * bytes) && tma_accepts(tensor.row * bytes) &&
         tensor.row * bytes <= kWrapBytes && tma_accepts(tensor.head * bytes) &&
         tma_accepts(tensor.batch * bytes);
}

std::string_view refusal(const Config& config, const AttentionProblem& problem,
                         const Target& target) {
  if (target.sm != (config.tcgen05 ? 100 : 90)) {
    return config.tcgen05 ? "it needs compute capability 10.0" : "it needs compute capability 9.0";
  }
  if (config.tcgen05 && problem.layout != KvLayout::kDense) return "it takes dense tensors";
  if (problem.dim > config.dim || problem.value_dim > config.value_dim) {
    return "the head dims are larger than its own";
  }
  if (config.wide() && problem.dim <= 256 && problem.value_dim <= 256) {
    return "it is for head dims over 256";
  }
  if (size_of(problem.k.dtype) != (config.reads_float8() ? 1 : 2)) {
    return config.reads_float8() ? "it needs an fp8 cache" : "it needs fp16 or bf16 keys";
  }
  if (config.multiplies_float8() &&
      (problem.q.dtype != DType::kFloat8E4M3 || problem.k.dtype != DType::kFloat8E4M3)) {
    return "it needs e4m3 queries, keys and values";
  }
  if (config.multiplies_float8() && size_of(problem.out.dtype) == 1) {
    return "its probabilities are too coarse for an output that is rounded to fp8 again";
  }
  if (config.transport == Transport::kTma && problem.layout == KvLayout::kPaged) {
    return "it does not read pages";
  }
  if (problem.mask.data != nullptr && config.masks != Masks::kAny) {
    if (config.masks == Masks::kNone) return "it takes no mask";
    if (problem.mask.dtype != DType::kBool) return "it takes only bool masks";
  }
  if (!config.shapes_logits && (needs_shaping(problem) || !problem.q_scale.is_one() ||
                                !problem.k_scale.is_one() || size_of(problem.out.dtype) == 1)) {
    return "it has no softcap, ALiBi, fp8 output or unusual scale";
  }
  if (config.transport == Transport::kTma &&
      !(problem.q_scale.is_one() && problem.k_scale.is_one() && problem.v_scale.is_one())) {
    return "it takes no quantisation scale";
  }
  if (config.values_in_keys && !values_are_keys(problem)) return "it needs V to be a view of K";
  if (problem.batch == 0 || problem.kv_rows == 0 || problem.k.data == nullptr) {
    return "there are no keys";
  }
  if (!is_aligned(problem.q, problem.dim) || !is_aligned(problem.k, problem.dim) ||
      !is_aligned(problem.v, problem.value_dim) || !is_aligned(problem.out, problem.value_dim)) {
    return "it needs contiguous rows whose addresses and lengths are multiples of 16 bytes";
  }
  const double requests = problem.layout == KvLayout::kDense ? problem.batch : 1;
  const double rows = static_cast<double>(problem.q_rows) * problem.heads;
  const double tiles =
      (requests * rows / kWarpgroupTileRows) + (1.0 * problem.batch * problem.heads);
  if (rows > kMaxLength || 2 * tiles > schedule::Counts::kFull)
    return "there are more rows than it can count";
  return {};
}

double cost(const Kernel& kernel, const AttentionProblem& problem, const Target& target) {
  constexpr double kReferenceProcessors = 132;
  constexpr double kBytesPerMicrosecond = 3.0e6;
  constexpr double kTileOverheadKeys = 128;
  constexpr double kLaunchMicroseconds = 3;
  constexpr double kPlanningMicroseconds = 2;
  constexpr double kCombineMicroseconds = 2;
  constexpr double kDecodeTileMicroseconds = 2;
  constexpr double kTieBreak = 1.0 / 16;  // Of kernels that wait for memory, the smallest wins.

  const Config& config = kernel.config;
  const auto [queries, keys] = typical_request(problem);
  const int pack = pack_of(config, problem);
  const double groups = 1.0 * problem.batch * problem.heads / pack;
  const double tiles = groups * std::ceil(queries * pack / config.rows());
  const double workers = 1.0 * target.processors * config.ctas_per_sm / config.cluster;

  // A tile walks the keys of its last query. Under a causal mask, earlier tiles have fewer.
  const double span = std::min(1.0 * config.rows() / pack, queries);
  const double longest =
      std::min(keys, problem.band.left + std::min(problem.band.right + span, queries));
  const bool slopes = problem.band.right < queries;
  const double average =
      slopes ? std::min(keys - ((std::min(queries, keys) - span) / 2), longest) : longest;
  const auto time_of = [&](double tile_keys) {
    const double flop =
        2.0 * config.warpgroup_rows() * config.warpgroup_tiles() * (config.dim + config.value_dim);
    const double walked = std::max(tile_keys, 1.0 * config.keys) + kTileOverheadKeys;
    return walked * flop * kReferenceProcessors * config.ctas_per_sm / (kernel.teraflops * 1e6);
  };
  const double memory = groups * longest * (problem.dim + problem.value_dim) *
                        size_of(problem.k.dtype) / kBytesPerMicrosecond;

  const bool decodes = queries * pack <= kWarpgroupTileRows;
  const bool alike = !slopes || decodes;
  // On a slope it is the shortest tile that is not full.
  const double rounds = alike ? std::ceil(tiles / workers)
                              : groups * std::max(queries * pack / config.rows(), 1.0) / workers;
  if (config.transport == Transport::kTma) {
    const double mma_time = std::max(rounds * time_of(average), time_of(longest));
    // A last round of few tiles leaves memory idle.
    const double streamed =
        alike ? (memory * (rounds - 1) * workers / tiles) + time_of(average) : 0;
    return kLaunchMicroseconds + std::max({mma_time, memory, streamed}) + (kTieBreak * mma_time);
  }

  // Split-KV spreads a few tiles evenly, down to the smallest split. In decode only one consumer
  // works, and a paged batch's rows are mostly in a few long prefills, whose tiles are full.
  const bool by_rows = decodes || problem.layout == KvLayout::kPaged;
  const double busy_tiles =
      by_rows ? groups * std::max(queries * pack, 1.0 * kWarpgroupTileRows) / config.rows() : tiles;
  const int least_kv_blocks = decodes ? schedule::SplitRule::kLeastDecodeKvBlocks
                                      : schedule::SplitRule::kLeastPrefillKvBlocks;
  const double split_time = time_of(std::min(longest, 128.0 * least_kv_blocks));
  const double busy_rounds = by_rows || tiles < workers ? busy_tiles / workers : rounds;
  // Small pages cost a loader about the time of 32 keys for each KV block.
  const double gathering = box_keys_of(config, problem) == 0 ? 1 + (32.0 / config.keys) : 1;
  // These kernels read all of a mask, which takes about as long as the rest.
  const double masking = problem.mask.data != nullptr && !decodes ? 2 : 1;
  const double mma_time =
      masking * std::max(busy_rounds * time_of(average) * gathering, split_time);
  const double combining = decodes ? kCombineMicroseconds : 3 * kCombineMicroseconds;
  // In decode one warp of a CTA does all its softmax, and cannot keep up with fp8's fewer bytes.
  const double reading =
      memory * (decodes && config.reads_float8() && config.ctas_per_sm == 1 ? 1.4 : 1);
  // A CTA takes such tiles one after another, at the pace of its loaders or of that one warp.
  const double key_time = box_keys_of(config, problem) == 0 ? 0.02
                          : problem.mask.data != nullptr    ? 0.016
                                                            : 0.006;
  const double waiting =
      decodes ? tiles / workers * (kDecodeTileMicroseconds + (longest * key_time)) : 0;
  return kLaunchMicroseconds + kPlanningMicroseconds + combining +
         std::max({mma_time, reading, waiting}) + (kTieBreak * (decodes ? split_time : mma_time));
}

}  // namespace tilewright::cuda::hopper
