// Writes new keys into a cache of shared keys on the CPU, a token at a time.
#include <array>
#include <cfloat>
#include <cmath>

#include "cpu/operator.h"
#include "cpu/rows.h"
#include "ops/sparse_cache/host_key.h"
#include "ops/sparse_cache/op.h"

namespace tilewright::cpu {
namespace {

float largest_finite(const float* values, int count) {
  float amax = 0;
#pragma omp simd reduction(max : amax)
  for (int i = 0; i < count; ++i) {
    const float size = std::fabs(values[i]);
    amax = max(amax, size <= FLT_MAX ? size : 0.0F);
  }
  return amax;
}

void write_key(const SparseWriteProblem& problem, const Kernels& kernels, int token, Place place) {
  const KeyCache& cache = problem.cache;
  std::array<float, kMaxKeyDim> values;
  kernels.read(row_of(problem.kv, problem.kv.offset(0, token, 0), cache.dim), values.data());
  if (cache.is_plain()) {
    kernels.write(values.data(), row_of(cache.tensor, cache.offset(place), cache.dim));
    return;
  }

  const KeyFormat format = format_of(cache.layout);
  CodedKey key;
  for (int group = 0; group < format.groups(); ++group) {
    float* members = &values[group * format.group];
    key.set_scale(format, group, scale_exponent(largest_finite(members, format.group)));
    scale_by(1 / key.scale(format, group), members, format.group);
  }
  kernels.write(values.data(), {key.codes.data(), DType::kFloat8E4M3, 1, format.coded});
  kernels.write(&values[format.coded],
                {key.tail.data(), DType::kBFloat16, 1, format.dim - format.coded});
  key.store(cache, place);
}

double steps(const SparseWriteProblem& problem) { return 3.0 * problem.tokens * problem.cache.dim; }

void compute(const SparseWriteProblem& problem, const Kernels& kernels, int threads) {
#pragma omp parallel for num_threads(threads) default(none) shared(problem, kernels)
  for (int token = 0; token < problem.tokens; ++token) {
    const int slot = problem.slot(token);
    if (slot >= 0) write_key(problem, kernels, token, problem.cache.place_of(slot));
  }
}

}  // namespace

void add_operators(OperatorList<SparseWriteProblem>& list) {
  add_row_operators(list, steps, compute);
}

}  // namespace tilewright::cpu
