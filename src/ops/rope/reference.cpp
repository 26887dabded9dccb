// The definition of rotary position embedding.
#include <cstdint>

#include "core/matrix_elements.h"
#include "ops/rope/op.h"

namespace tilewright::reference {

void run(const RopeProblem& problem) {
  for (int token = 0; token < problem.tokens; ++token) {
    const auto position = static_cast<int>(problem.positions.at(token));
    for (int head = 0; head < problem.heads(); ++head) {
      const Strided& tensor = problem.tensor_of(head);
      for (int pair = 0; pair < problem.pairs; ++pair) {
        const std::int64_t first = problem.pair_at(token, head, pair);
        const std::int64_t second = first + (problem.partner() * tensor.column);
        double a = host::load(tensor, first);
        double b = host::load(tensor, second);
        rotate_pair(a, b, load(problem.cos_sin, 0, position, pair),
                    load(problem.cos_sin, 0, position, problem.pairs + pair));
        host::store(tensor, first, a);
        host::store(tensor, second, b);
      }
    }
  }
}

}  // namespace tilewright::reference
