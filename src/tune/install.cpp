// Turns tuning entries into the table that dispatch reads. Each shape is validated as a call would
// be, so its key is made by the same code as the call's.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "core/reject.h"
#include "cpu/instruction_set.h"
#include "dispatch/dispatch.h"
#include "dispatch/tuned_choices.h"
#include "ops/attention/op.h"
#include "ops/gemm/op.h"
#include "ops/gemm/packed/layout.h"
#include "tilewright/error.h"
#include "tilewright/info.h"
#include "tilewright/tuning.h"
#include "tune/tiling.h"

namespace tilewright {
namespace {

/// Discovery reads no memory, and takes a null address for an aligned one.
TensorView dense(DType dtype, std::initializer_list<std::int64_t> shape) {
  return TensorView::contiguous(nullptr, dtype, shape);
}

TensorView matrices(DType dtype, std::int64_t count, std::int64_t rows, std::int64_t columns,
                    bool column_major) {
  if (column_major) return dense(dtype, {count, columns, rows}).transposed(1, 2);
  return dense(dtype, {count, rows, columns});
}

void require_lengths(std::initializer_list<std::int64_t> lengths, std::int64_t least) {
  for (const std::int64_t length : lengths) {
    if (length < least || length > kMaxLength) {
      reject("it has a size of ", length, ", which must be from ", least, " to ", kMaxLength);
    }
  }
}

/// The values of K that share a scale.
std::int64_t scale_group_of(const GemmShape& s) {
  if (s.packed_b == WeightFormat::kMxfp4) return 32;
  if (s.packed_b == WeightFormat::kNvfp4) return 16;
  if (s.packed_b && s.group_size == -1) return s.k;
  require_lengths({s.group_size}, 0);
  return s.group_size == 0 ? kScaleBlock : s.group_size;
}

PackedWeights packed_weights(const GemmShape& s, WeightFormat format, std::int64_t count) {
  const std::int64_t group = scale_group_of(s);
  if (s.k % group != 0) reject("its K is ", s.k, ", which groups of ", group, " do not divide");
  return {.format = format,
          .k = s.k,
          .codes = dense(DType::kUInt8, {count, s.n, packed_row_bytes(static_cast<int>(s.k))}),
          .scales = dense(format == WeightFormat::kInt4 ? s.a : DType::kUInt8,
                          {count, s.k / group, s.n})};
}

GemmProblem problem_of(const GemmShape& s) {
  require_lengths({s.m, s.n, s.k}, 1);
  require_lengths({s.groups}, 0);
  const std::int64_t count = std::max<std::int64_t>(s.groups, 1);
  GemmArguments plain{.a = matrices(s.a, 1, s.m, s.k, s.a_column_major),
                      .out = dense(s.out, {1, s.m, s.n})};
  if (s.packed_b) {
    plain.packed_b = packed_weights(s, *s.packed_b, count);
  } else {
    plain.b = matrices(s.b, count, s.k, s.n, s.b_column_major);
  }
  if (s.block_scales) {
    const std::int64_t side = scale_group_of(s);
    const std::int64_t k_blocks = ceil_div(s.k, side);
    if (size_of(s.a) == 1) plain.a_scale = dense(DType::kFloat32, {s.m, k_blocks});
    plain.b_scale = dense(DType::kFloat32, {count, k_blocks, ceil_div(s.n, side)});
  }
  if (s.groups == 0) return validate(plain, Purpose::kDiscovery);
  return validate(GroupedGemmArguments{.a = plain.a,
                                       .b = plain.b,
                                       .offsets = dense(DType::kInt32, {s.groups}),
                                       .out = plain.out,
                                       .a_scale = plain.a_scale,
                                       .b_scale = plain.b_scale,
                                       .packed_b = plain.packed_b},
                  Purpose::kDiscovery);
}

AttentionProblem problem_of(const AttentionShape& s) {
  require_lengths({s.batch, s.heads, s.kv_heads, s.q_len, s.kv_len, s.dim, s.value_dim}, 1);
  require_lengths({s.page_size}, 0);
  const AttentionOptions options{.causal = s.causal, .window = {.left = s.window}};
  if (s.page_size == 0) {
    return validate(
        AttentionArguments{.q = dense(s.dtype, {s.batch, s.heads, s.q_len, s.dim}),
                           .k = dense(s.dtype, {s.batch, s.kv_heads, s.kv_len, s.dim}),
                           .v = dense(s.dtype, {s.batch, s.kv_heads, s.kv_len, s.value_dim}),
                           .out = dense(s.dtype, {s.batch, s.heads, s.q_len, s.value_dim}),
                           .options = options},
        Purpose::kDiscovery);
  }
  const std::int64_t rows = s.batch * s.q_len;
  const std::int64_t columns = ceil_div(s.kv_len, s.page_size);
  const std::int64_t pages = s.batch * columns;
  return validate(
      PagedAttentionArguments{
          .q = dense(s.dtype, {rows, s.heads, s.dim}),
          .k_cache = dense(s.dtype, {pages, s.page_size, s.kv_heads, s.dim}),
          .v_cache = dense(s.dtype, {pages, s.page_size, s.kv_heads, s.value_dim}),
          .cu_seqlens_q = dense(DType::kInt32, {s.batch + 1}),
          .kv_lens = dense(DType::kInt32, {s.batch}),
          .block_table = dense(DType::kInt32, {s.batch, columns}),
          .out = dense(s.dtype, {rows, s.heads, s.value_dim}),
          .options = options},
      Purpose::kDiscovery);
}

using Table = std::tuple<tune::Winners<GemmProblem>, tune::Winners<AttentionProblem>>;

/// Throws InvalidArgument, with the reason, if the entry cannot be used.
template <class Problem>
void add(Table& table, const Problem& problem, const TuningEntry& entry, Device device) {
  const std::string& name = entry.operator_name;
  const OperatorList<Problem>& operators = operators_on<Problem>(device.kind);
  const auto found =
      std::ranges::find(operators, name, [](const auto& each) { return each->info().name; });
  if (found == operators.end() || !is_allowed((*found)->info(), {})) {
    reject("this build has no operator ", name, " for plain calls");
  }
  if (entry.tiling && *entry.tiling != tune::tiling_of((*found)->info())) {
    reject(name, " no longer has the recorded tiling");
  }
  const Setting forced = setting_for(device, {.backend = name});
  if (Candidates(problem, forced).ranked().empty()) reject(name, " does not support this size");
  std::get<tune::Winners<Problem>>(table)[tuning_key(problem, device)] = found->get();
}

}  // namespace

std::string tuning_name(Device device) {
  if (device.kind == Device::Kind::kCpu) return "CPU " + std::string(cpu::instruction_set());
  for (const DeviceInfo& info : devices()) {
    if (info.device == device) return info.name;
  }
  reject("device is ", device, ", which this process or build cannot reach");
}

std::vector<PassedOver> install_tuning(std::span<const TuningEntry> entries) {
  // Looking for GPUs starts the CUDA driver, which a process that will fork must not do lightly.
  std::map<std::string, std::vector<Device>> by_name{{tuning_name(Device::cpu()), {Device::cpu()}}};
  if (std::ranges::any_of(entries, [](const auto& e) { return !e.device.starts_with("CPU"); })) {
    for (const DeviceInfo& info : devices()) {
      if (info.device.kind == Device::Kind::kCuda) by_name[info.name].push_back(info.device);
    }
  }

  Table table;
  std::vector<PassedOver> passed_over;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    const TuningEntry& entry = entries[index];
    try {
      const auto here = by_name.find(entry.device);
      if (here == by_name.end()) reject("it is for another device, ", entry.device);
      for (const Device device : here->second) {
        std::visit([&](const auto& shape) { add(table, problem_of(shape), entry, device); },
                   entry.shape);
      }
    } catch (const InvalidArgument& error) {
      passed_over.push_back({.entry = index, .reason = error.what()});
    } catch (const DeviceError& error) {  // The build has no code for that card.
      passed_over.push_back({.entry = index, .reason = error.what()});
    }
  }
  std::apply([](auto&... winners) { (tune::publish(std::move(winners)), ...); }, table);
  return passed_over;
}

}  // namespace tilewright
