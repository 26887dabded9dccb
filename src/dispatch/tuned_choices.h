// The operators that tuning found fastest. Dispatch asks here before it asks the cost model.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "core/declaration.h"
#include "tilewright/tensor.h"

namespace tilewright::tune {

// Parts of a TuningKey.

inline int number_of(Device device) {
  return device.kind == Device::Kind::kCpu ? -1 : device.index;
}

/// An operand's type, which of its last two dimensions is dense, and whether its rows are aligned.
template <class Tensor>
int form_of(const Tensor& tensor) {
  constexpr int kAlignment = 16;  // What vector loads and TMA ask of an address and a stride.
  bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment == 0;
  for (const std::int64_t stride : std::array{tensor.batch, tensor.row, tensor.column}) {
    aligned = aligned && (stride == 1 || stride * size_of(tensor.dtype) % kAlignment == 0);
  }
  return (static_cast<int>(tensor.dtype) << 3) | (int{tensor.row == 1} << 2) |
         (int{tensor.column == 1} << 1) | int{aligned};
}

template <class Problem>
using Winners = std::map<TuningKey, const Operator<Problem>*>;

/// Null while no tuning is loaded. A table is never changed or freed, so readers take no lock.
template <class Problem>
inline constinit std::atomic<const Winners<Problem>*> current_winners = nullptr;

template <class Problem>
void publish(Winners<Problem> winners) {
  // Another thread may be reading an earlier table, even while the process exits.
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): only host code calls this.
  static auto* const tables = new std::list<Winners<Problem>>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  current_winners<Problem>.store(
      winners.empty() ? nullptr : &tables->emplace_back(std::move(winners)),
      std::memory_order_release);
}

/// Null, unless the problem was tuned and its winner supports this very call.
template <class Problem>
const Operator<Problem>* tuned_choice(const Problem& problem, Device device, const Target& target) {
  if constexpr (requires { tuning_key(problem, device); }) {
    const Winners<Problem>* winners = current_winners<Problem>.load(std::memory_order_acquire);
    if (winners == nullptr) return nullptr;
    // A winner belongs to one size of batch, and operators differ in their bits.
    if constexpr (requires { problem.batch_invariant; }) {
      if (problem.batch_invariant) return nullptr;
    }
    const auto found = winners->find(tuning_key(problem, device));
    if (found != winners->end() && found->second->missing_feature(problem).empty() &&
        found->second->refusal(problem, target).empty()) {
      return found->second;
    }
  }
  return nullptr;
}

}  // namespace tilewright::tune
