// The append step on the CPU, a token at a time. Its angles are converted once for all its heads.
#include <array>
#include <cmath>

#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/append_attention/append.h"
#include "ops/rope/problem.h"

namespace tilewright::cpu {
namespace {

using Line = std::array<float, kMaxDim>;

void normalise(Line& head, const HeadGroup& group, const HeadTransform& transform,
               const Kernels& kernels) {
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int d = 0; d < group.width; ++d) squares += double{head[d]} * head[d];
  const auto factor =
      static_cast<float>(1 / std::sqrt((squares / group.width) + transform.norm_eps));
  Line weights;
  kernels.read(row_of(group.norm, 0, group.width), weights.data());
#pragma omp simd
  for (int d = 0; d < group.width; ++d) {
    head[d] = head[d] * factor * (weights[d] + transform.norm_offset);
  }
}

void rotate(Line& head, const Line& cos_sin, int pairs, bool interleaved) {
  if (interleaved) {
    for (int i = 0, d = 0; i < pairs; ++i, d += 2) {
      rotate_pair(head[d], head[d + 1], cos_sin[i], cos_sin[pairs + i]);
    }
    return;
  }
#pragma omp simd
  for (int i = 0; i < pairs; ++i) {
    rotate_pair(head[i], head[pairs + i], cos_sin[i], cos_sin[pairs + i]);
  }
}

void append_token(const AppendProblem& problem, const Kernels& kernels, int request, int token) {
  const HeadTransform& transform = problem.transform;
  Line cos_sin;
  if (transform.pairs > 0) {
    const Matrix& table = transform.cos_sin;
    kernels.read(
        row_of(table, table.offset(0, transform.positions.at(token), 0), 2 * transform.pairs),
        cos_sin.data());
  }
  const Request rows = problem.attention.request(request);
  const Slot slot = problem.slot(request, token, rows.q_start + rows.q_len, rows.kv_len);
  Line head;
  for (int index = 0; index < problem.heads; ++index) {
    const HeadMove move(problem, token, index, slot);
    const HeadGroup& group = move.group;
    kernels.read(row_of(group.source, move.from, group.width), head.data());
    if (group.norm.data != nullptr) normalise(head, group, transform, kernels);
    rotate(head, cos_sin, group.pairs, transform.interleaved);
    if (move.scale != 1) {
      for (int d = 0; d < group.width; ++d) head[d] = problem.scaled(head[d], move.scale);
    }
    kernels.write(head.data(), row_of(group.destination, move.to, group.width));
  }
}

double steps(const AppendProblem& problem) {
  return 3.0 * problem.attention.q_rows * problem.heads * problem.attention.dim;
}

void compute(const AppendProblem& problem, const Kernels& kernels, int threads) {
  const Boundaries segments = problem.attention.query_boundaries();
  const Range tokens{.begin = segments.end_of(0), .end = segments.end_of(problem.attention.batch)};
#pragma omp parallel num_threads(threads) default(none) shared(problem, kernels, segments, tokens)
  {
    int request = 0;  // A thread's tokens only rise.
#pragma omp for schedule(static)
    for (int token = tokens.begin; token < tokens.end; ++token) {
      while (segments.end_of(request + 1) <= token) ++request;
      append_token(problem, kernels, request, token);
    }
  }
}

}  // namespace

void add_operators(OperatorList<AppendProblem>& list) { add_row_operators(list, steps, compute); }

}  // namespace tilewright::cpu
