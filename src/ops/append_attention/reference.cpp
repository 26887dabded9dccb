// The definition of append_attention. q and k are transformed in fp64, and rounded once.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/matrix_elements.h"
#include "ops/append_attention/op.h"
#include "ops/append_attention/steps.h"
#include "ops/rope/problem.h"

namespace tilewright::reference {
namespace {

void move_head(const HeadTransform& transform, const HeadMove& move, int token) {
  const HeadGroup& group = move.group;
  std::vector<double> head(group.width);
  double squares = 0;
  for (int d = 0; d < group.width; ++d) {
    head[d] = host::load(group.source, move.from + (d * group.source.column));
    squares += head[d] * head[d];
  }
  if (group.norm.data != nullptr) {
    const double rms = std::sqrt((squares / group.width) + transform.norm_eps);
    for (int d = 0; d < group.width; ++d) {
      head[d] = head[d] / rms * (load(group.norm, 0, 0, d) + transform.norm_offset);
    }
  }
  for (int pair = 0; pair < group.pairs; ++pair) {
    const auto position = static_cast<int>(transform.positions.at(token));
    const int first = transform.interleaved ? 2 * pair : pair;
    rotate_pair(head[first], head[first + (transform.interleaved ? 1 : group.pairs)],
                load(transform.cos_sin, 0, position, pair),
                load(transform.cos_sin, 0, position, group.pairs + pair));
  }
  for (int d = 0; d < group.width; ++d) {
    host::store(group.destination, move.to + (d * group.destination.column), head[d] / move.scale);
  }
}

}  // namespace

void run(const AppendProblem& problem) {
  for (int request = 0; request < problem.attention.batch; ++request) {
    const Request rows = problem.attention.request(request);
    const int end = rows.q_start + rows.q_len;
    for (int token = rows.q_start; token < end; ++token) {
      const Slot slot = problem.slot(request, token, end, rows.kv_len);
      for (int head = 0; head < problem.heads; ++head) {
        move_head(problem.transform, HeadMove(problem, token, head, slot), token);
      }
    }
  }
}

void run(const AppendAttentionProblem& problem) {
  std::vector<std::byte> buffers(AppendSteps(problem, Target{}).bytes);
  const AppendSteps steps(problem, Target{}, reinterpret_cast<std::uintptr_t>(buffers.data()));
  run(steps.append);
  run(steps.attention);
}

}  // namespace tilewright::reference
