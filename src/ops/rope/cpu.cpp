// RoPE on the CPU, a token at a time. Its cosines and sines are converted once for all its heads.
#include <array>
#include <cstdint>

#include "core/host_device.h"
#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/rope/op.h"

namespace tilewright::cpu {
namespace {

constexpr int kChunk = 128;

/// Up to kChunk pairs of each head, from `pair` on.
void rotate_heads(const RopeProblem& problem, const Kernels& kernels, int token, int pair) {
  const int count = min(kChunk, problem.pairs - pair);
  const Matrix& table = problem.cos_sin;
  const std::int64_t position = problem.positions.at(token);
  std::array<float, kChunk> cos;
  std::array<float, kChunk> sin;
  kernels.read(row_of(table, table.offset(0, position, pair), count), cos.data());
  kernels.read(row_of(table, table.offset(0, position, problem.pairs + pair), count), sin.data());

  std::array<float, kChunk> a;
  std::array<float, kChunk> b;
  for (int head = 0; head < problem.heads(); ++head) {
    const Strided& tensor = problem.tensor_of(head);
    const auto one_of_each_pair = [&](int dim) {
      Row row = row_of(tensor, problem.pair_at(token, head, pair) + (dim * tensor.column), count);
      if (problem.interleaved) row.stride *= 2;
      return row;
    };
    const Row firsts = one_of_each_pair(0);
    const Row seconds = one_of_each_pair(problem.partner());
    kernels.read(firsts, a.data());
    kernels.read(seconds, b.data());
#pragma omp simd
    for (int i = 0; i < count; ++i) rotate_pair(a[i], b[i], cos[i], sin[i]);
    kernels.write(a.data(), firsts);
    kernels.write(b.data(), seconds);
  }
}

double steps(const RopeProblem& problem) {
  return 6.0 * problem.tokens * problem.heads() * problem.pairs;
}

void compute(const RopeProblem& problem, const Kernels& kernels, int threads) {
#pragma omp parallel for num_threads(threads) default(none) shared(problem, kernels)
  for (int token = 0; token < problem.tokens; ++token) {
    for (int pair = 0; pair < problem.pairs; pair += kChunk) {
      rotate_heads(problem, kernels, token, pair);
    }
  }
}

}  // namespace

void add_operators(OperatorList<RopeProblem>& list) { add_row_operators(list, steps, compute); }

}  // namespace tilewright::cpu
