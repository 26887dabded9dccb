// The operators that tuning found fastest. Dispatch asks here before it asks the cost model.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <tuple>

#include "ops/attention/problem.h"
#include "ops/gemm/problem.h"
#include "core/operator.h"
#include "tilewright/tensor.h"

namespace tilewright::tune {

/// What a call must share with a tuned problem: its device and sizes, and each operand's type,
/// layout and alignment.
using Key = std::array<int, 17>;

Key key_of(const GemmProblem& problem, Device device);
Key key_of(const AttentionProblem& problem, Device device);

template <class Problem>
using Winners = std::map<Key, const Operator<Problem>*>;

using Table = std::tuple<Winners<GemmProblem>, Winners<AttentionProblem>>;

/// Null while no tuning is loaded. A table is never changed or freed, so readers take no lock.
extern std::atomic<const Table*> current_table;

/// Replaces the current table.
void publish(Table table);

/// Null, unless the problem was tuned and its winner supports this very call.
template <class Problem>
const Operator<Problem>* tuned_choice(const Problem& problem, Device device, const Target& target) {
  if constexpr (requires { key_of(problem, device); }) {
    const Table* table = current_table.load(std::memory_order_acquire);
    if (table == nullptr) return nullptr;
    // A winner belongs to one size of batch, and operators differ in their bits.
    if constexpr (requires { problem.batch_invariant; }) {
      if (problem.batch_invariant) return nullptr;
    }
    const auto& winners = std::get<Winners<Problem>>(*table);
    const auto found = winners.find(key_of(problem, device));
    if (found != winners.end() && found->second->refusal(problem, target).empty()) {
      return found->second;
    }
  }
  return nullptr;
}

}  // namespace tilewright::tune
