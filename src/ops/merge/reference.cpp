// The definition of the merge of two attention results.

#include "core/floats.h"
#include "ops/attention/reference_softmax.h"
#include "ops/merge/op.h"

namespace tilewright::reference {
namespace {

using host::load;
using host::store;

void merge_row(const MergeProblem& p, int batch, int head, int row) {
  const double lse_a = load(p.lse_a, p.lse_a.offset(batch, head, row));
  const double lse_b = load(p.lse_b, p.lse_b.offset(batch, head, row));
  const Softmax softmax({lse_a, lse_b});
  for (int d = 0; d < p.dim; ++d) {
    const double a = lse_a == kHidden ? 0 : load(p.out_a, p.out_a.offset(batch, head, row, d));
    const double b = lse_b == kHidden ? 0 : load(p.out_b, p.out_b.offset(batch, head, row, d));
    store(p.out, p.out.offset(batch, head, row, d),
          (softmax.weights[0] * a) + (softmax.weights[1] * b));
  }
  store(p.lse, p.lse.offset(batch, head, row), softmax.lse);
}

}  // namespace

void run(const MergeProblem& problem) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int head = 0; head < problem.heads; ++head) {
      for (int row = 0; row < problem.rows; ++row) merge_row(problem, batch, head, row);
    }
  }
}

}  // namespace tilewright::reference
