// The definition of a write to a cache of shared keys.
#include <algorithm>
#include <cmath>

#include "core/matrix_elements.h"
#include "ops/sparse_cache/host_key.h"
#include "ops/sparse_cache/op.h"

namespace tilewright::reference {
namespace {

CodedKey encode(const SparseWriteProblem& p, int token) {
  const KeyFormat format = format_of(p.cache.layout);
  const auto value = [&](int d) { return load(p.kv, 0, token, d); };
  CodedKey key;
  for (int group = 0; group < format.groups(); ++group) {
    const Range dims{.begin = group * format.group, .end = (group + 1) * format.group};
    double least = 1e-4;
    for (int d = dims.begin; d < dims.end; ++d) {
      if (std::isfinite(value(d))) least = std::max(least, std::abs(value(d)) / 448);
    }
    const auto exponent = static_cast<int>(std::ceil(std::log2(least)));
    key.set_scale(format, group, exponent + host::kFloatBias);
    for (int d = dims.begin; d < dims.end; ++d) {
      key.codes[d] = host::Float8E4M3(static_cast<float>(std::ldexp(value(d), -exponent)));
    }
  }
  for (int d = format.coded; d < format.dim; ++d) {
    key.tail[d - format.coded] = host::BFloat16(static_cast<float>(value(d)));
  }
  return key;
}

}  // namespace

void run(const SparseWriteProblem& problem) {
  const KeyCache& cache = problem.cache;
  for (int token = 0; token < problem.tokens; ++token) {
    if (problem.slot(token) < 0) continue;
    const Place place = cache.place_of(problem.slot(token));
    if (!cache.is_plain()) {
      encode(problem, token).store(cache, place);
      continue;
    }
    for (int d = 0; d < cache.dim; ++d) {
      host::store(cache.tensor, cache.offset(place, d), load(problem.kv, 0, token, d));
    }
  }
}

}  // namespace tilewright::reference
