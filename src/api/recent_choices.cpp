#include "dispatch/recent_choices.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tilewright {
namespace {

constexpr std::uintptr_t kLargestAlignment = 256;

template <class Problem>
struct Question {
  Problem problem;
  Target target;
  bool shares_memory;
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
template <std::size_t kRemembered, class Problem>
const Operator<Problem>*& look_up(Question<Problem>& question) {
  struct Entry {
    std::array<std::byte, sizeof(Question<Problem>)> question;
    const Operator<Problem>* choice;
  };
  thread_local struct {
    std::array<Entry, kRemembered> entries;
    std::size_t oldest;
  } memory{};

#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&question);
#endif
  const void* bytes = &question;
  for (Entry& entry : memory.entries) {
    if (std::memcmp(entry.question.data(), bytes, sizeof(question)) == 0) return entry.choice;
  }
  Entry& entry = memory.entries[memory.oldest++ % kRemembered];
  std::memcpy(entry.question.data(), bytes, sizeof(question));
  entry.choice = nullptr;
  return entry.choice;
}

}  // namespace

const Operator<AttentionProblem>*& recent_choice(const AttentionProblem& problem,
                                                 const Target& target) {
  Question<AttentionProblem> question{
      .problem = problem, .target = target, .shares_memory = problem.k.data == problem.v.data};
  AttentionProblem& p = question.problem;
  keep_alignment(p.q.data, p.k.data, p.v.data, p.out.data, p.lse.data, p.mask.data, p.sinks.data,
                 p.alibi_slopes.data, p.cu_seqlens_q.data, p.cu_seqlens_k.data, p.kv_lens.data,
                 p.block_table.data, p.q_scale.data, p.k_scale.data, p.v_scale.data,
                 p.out_scale.data);
  return look_up<4>(question);
}

const Operator<GemmProblem>*& recent_choice(const GemmProblem& problem, const Target& target) {
  Question<GemmProblem> question{
      .problem = problem, .target = target, .shares_memory = problem.c.data == problem.out.data};
  GemmProblem& p = question.problem;
  keep_alignment(p.a.data, p.b.data, p.out.data, p.bias.data, p.c.data, p.a_scale.data,
                 p.b_scale.data, p.offsets.data, p.row_weights);
  return look_up<16>(question);  // One layer of a model may pose ten different products.
}

}  // namespace tilewright
