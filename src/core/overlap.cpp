#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

namespace tilewright {
namespace {

/// Decides whether a number is a sum of multiples of steps, each taken a bounded number of times.
class StepSum {
 public:
  /// Allows `step` to be taken from 0 to `most` times.
  void allow(std::int64_t step, std::int64_t most) {
    if (step == 0 || most == 0) return;
    reach_ += step * most;
    int index = 0;
    while (index < count_ && terms_[index].step > step) ++index;
    if (index == count_ || terms_[index].step != step) {
      for (int later = count_++; later > index; --later) terms_[later] = terms_[later - 1];
      terms_[index] = {.step = step, .most = 0};
    }
    terms_[index].most += most;
  }

  bool reaches(std::int64_t target) { return search(0, target, reach_); }

 private:
  struct Term {
    std::int64_t step, most;
  };

  // Long steps come first, and leave few choices from which the shorter ones can finish.
  bool search(int index, std::int64_t target, std::int64_t reach) {
    if (target < 0 || target > reach) return false;
    if (index == count_) return true;
    const auto [step, most] = terms_[index];
    const std::int64_t rest = reach - (step * most);
    for (std::int64_t times = std::min(most, target / step); times >= 0; --times) {
      const std::int64_t remainder = target - (times * step);
      if (remainder > rest) return false;
      if (--budget_ < 0 || search(index + 1, remainder, rest)) return true;
    }
    return false;
  }

  std::array<Term, (2 * TensorView::kMaxRank) + 1> terms_{};
  int count_ = 0;
  int budget_ = 1 << 24;
  std::int64_t reach_ = 0;
};

struct ByteRange {
  std::uintptr_t first, last;
};

ByteRange bytes_of(const TensorView& view) {
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  const int size = size_of(view.dtype);
  ByteRange range{.first = address, .last = address + size - 1};
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t span = (view.shape[axis] - 1) * view.strides[axis] * size;
    (span < 0 ? range.first : range.last) += span;
  }
  return range;
}

void allow_axes(StepSum& sum, const TensorView& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    sum.allow(std::abs(view.strides[axis]) * size_of(view.dtype), view.shape[axis] - 1);
  }
}

/// The usual case: every axis steps past all that the finer ones span.
bool is_nested(const TensorView& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    const std::int64_t stride = std::abs(view.strides[axis]);
    std::int64_t finer = 0;
    for (int other = 0; other < view.rank; ++other) {
      if (other == axis || view.shape[other] == 1) continue;
      const std::int64_t step = std::abs(view.strides[other]);
      if (step <= stride) finer += step * (view.shape[other] - 1);
    }
    if (stride <= finer) return false;
  }
  return true;
}

}  // namespace

bool overlap(const TensorView& first, const TensorView& second) {
  if (is_empty(first) || is_empty(second)) return false;
  const ByteRange a = bytes_of(first);
  const ByteRange b = bytes_of(second);
  if (a.last < b.first || b.last < a.first) return false;

  // Walk up from the start of one and down from the end of the other, and try to meet.
  StepSum sum;
  allow_axes(sum, first);
  allow_axes(sum, second);
  sum.allow(1, size_of(first.dtype) + size_of(second.dtype) - 2);
  return sum.reaches(static_cast<std::int64_t>(b.last - a.first));
}

bool overlaps_itself(const TensorView& view) {
  if (is_empty(view) || is_nested(view)) return false;

  // Two indices that collide first differ on some axis. Hold the earlier axes still, and compare
  // that axis's first slice with the rest of it.
  TensorView head = view;
  for (int axis = 0; axis < view.rank; ++axis) {
    TensorView tail = head;
    head.shape[axis] = 1;
    if (--tail.shape[axis] == 0) continue;
    tail.data = static_cast<char*>(view.data) + (view.strides[axis] * size_of(view.dtype));
    if (overlap(head, tail)) return true;
  }
  return false;
}

}  // namespace tilewright
