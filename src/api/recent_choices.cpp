#include "api/recent_choices.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tilewright {
namespace {

constexpr std::uintptr_t kLargestAlignment = 256;
constexpr std::size_t kRemembered = 4;

struct Question {
  AttentionProblem problem;
  Target target;
  bool values_start_at_keys;
};

template <class... Pointees>
void keep_alignment(Pointees*&... addresses) {
  const auto reduced = [](const void* address) {
    const std::uintptr_t low_bits = reinterpret_cast<std::uintptr_t>(address) % kLargestAlignment;
    return address == nullptr ? 0 : kLargestAlignment + low_bits;
  };
  ((addresses = reinterpret_cast<Pointees*>(reduced(addresses))), ...);
}

/// Questions are compared as bytes, so that no field can be forgotten. Stray bytes of padding could
/// only make equal ones look different, which costs time and no more.
struct Memory {
  struct Entry {
    std::array<std::byte, sizeof(Question)> question;
    const Operator<AttentionProblem>* choice;
  };
  std::array<Entry, kRemembered> entries;
  std::size_t oldest;
};

}  // namespace

const Operator<AttentionProblem>*& recent_choice(const AttentionProblem& problem,
                                                 const Target& target) {
  Question question{.problem = problem,
                    .target = target,
                    .values_start_at_keys = problem.k.data == problem.v.data};
  AttentionProblem& p = question.problem;
  keep_alignment(p.q.data, p.k.data, p.v.data, p.out.data, p.lse.data, p.mask.data, p.sinks.data,
                 p.alibi_slopes.data, p.cu_seqlens_q.data, p.cu_seqlens_k.data, p.kv_lens.data,
                 p.block_table.data, p.q_scale.data, p.k_scale.data, p.v_scale.data,
                 p.out_scale.data);
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&question);
#endif
  const void* bytes = &question;

  thread_local Memory memory{};
  for (Memory::Entry& entry : memory.entries) {
    if (std::memcmp(entry.question.data(), bytes, sizeof(Question)) == 0) return entry.choice;
  }
  Memory::Entry& entry = memory.entries[memory.oldest++ % kRemembered];
  std::memcpy(entry.question.data(), bytes, sizeof(Question));
  entry.choice = nullptr;
  return entry.choice;
}

}  // namespace tilewright
