#include "dispatch/tuned_choices.h"

#include <cstdint>
#include <initializer_list>
#include <list>
#include <mutex>
#include <utility>

namespace tilewright::tune {
namespace {

/// What vector loads and TMA ask of an address and a stride.
constexpr int kAlignment = 16;

int number_of(Device device) { return device.kind == Device::Kind::kCpu ? -1 : device.index; }

/// An operand's type, which of its last two dimensions is dense, and whether its lines are aligned.
template <class Tensor>
int form_of(const Tensor& tensor) {
  bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment == 0;
  for (const std::int64_t stride : {tensor.batch, tensor.row, tensor.column}) {
    aligned = aligned && (stride == 1 || stride * size_of(tensor.dtype) % kAlignment == 0);
  }
  return (static_cast<int>(tensor.dtype) << 3) | (int{tensor.row == 1} << 2) |
         (int{tensor.column == 1} << 1) | int{aligned};
}

}  // namespace

constinit std::atomic<const Table*> current_table = nullptr;

// The epilogue is left out, so that a size's winner also serves it under a bias or an activation.
Key key_of(const GemmProblem& problem, Device device) {
  return {problem.rows,
          problem.columns,
          problem.depth,
          problem.batch,
          int{problem.grouped},
          form_of(problem.a),
          form_of(problem.b),
          form_of(problem.out),
          int{problem.a_scale.varies_with_depth() || problem.b_scale.varies_with_depth()},
          number_of(device)};
}

Key key_of(const AttentionProblem& problem, Device device) {
  return {problem.q_rows,
          problem.kv_rows,
          problem.batch,
          problem.heads,
          problem.kv_heads,
          problem.dim,
          problem.value_dim,
          problem.page_size,
          problem.band.left,
          problem.band.right,
          form_of(problem.q),
          form_of(problem.k),
          form_of(problem.v),
          form_of(problem.out),
          number_of(device),
          static_cast<int>(problem.layout),
          int{needs_shaping(problem)}};
}

void publish(Table table) {
  if (table == Table()) {
    current_table.store(nullptr, std::memory_order_release);
    return;
  }
  // Another thread may be reading an earlier table, even while the process exits.
  static auto* const tables = new std::list<Table>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  current_table.store(&tables->emplace_back(std::move(table)), std::memory_order_release);
}

}  // namespace tilewright::tune
