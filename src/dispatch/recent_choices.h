// Asking every operator about a problem takes a microsecond, and the layers of a model pose the
// same few problems over and over. So each thread remembers its last few choices.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/operator.h"

namespace tilewright::recent {

/// All that a choice depends on. Addresses count only for what an operator may ask of them: which
/// are null, their alignment, and whether two tensors start together.
template <class Problem>
struct Question {
  Problem problem;
  Target target;
  bool shares_memory;
};

template <class... Pointees>
void keep_alignment(Pointees*&... addresses) {
  constexpr std::uintptr_t kLargestAlignment = 256;
  const auto reduced = [](const void* address) {
    const std::uintptr_t low_bits = reinterpret_cast<std::uintptr_t>(address) % kLargestAlignment;
    return address == nullptr ? 0 : kLargestAlignment + low_bits;
  };
  ((addresses = reinterpret_cast<Pointees*>(reduced(addresses))), ...);
}

/// Where this thread keeps its choice, until its next call: null if there is none yet.
///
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

}  // namespace tilewright::recent
