// RoPE on any GPU. A thread turns eight pairs, which are two chunks in either layout, of one head
// or of a few. It asks for them before it follows the token's position into the table, so the two
// waits overlap.
#include <cmath>
#include <cstdint>
#include <memory>

#include "core/divisor.h"
#include "cuda/pdl.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/row_walk.cuh"
#include "cuda/tile/vector_rows.h"
#include "ops/rope/op.h"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 128;

/// How a thread gets at its values.
enum class Access : std::uint8_t {
  kAny,          ///< Any strides, sizes and type of table.
  kVectors,      ///< Whole, aligned chunks: the fewest instructions between the wait and the end.
  kManyVectors,  ///< Those of four heads, which share their angles: more bytes in flight.
};

TW_HOST_DEVICE constexpr int heads_of(Access access) {
  return access == Access::kManyVectors ? 4 : 1;
}

struct RopeParams {
  RopeProblem problem;
  Divisor row_chunks;   ///< Threads along a head.
  Divisor head_groups;  ///< Rows of them in a token.
};

struct Angles {
  float cos[kChunkSize], sin[kChunkSize];
};

template <class Stored, Access How, class Tensor>
TW_DEVICE Chunk<Stored> load(const Tensor& tensor, std::int64_t offset, int count) {
  if constexpr (How == Access::kAny) return Chunk<Stored>::load(tensor, offset, count);
  return *reinterpret_cast<const Chunk<Stored>*>(static_cast<const Stored*>(tensor.data) + offset);
}

/// From `pair` on. A position outside the table gives NaN.
template <class Element, Access How>
TW_DEVICE Angles load_angles(const RopeProblem& problem, std::int64_t position, int pair) {
  const Matrix& table = problem.cos_sin;
  const int count = problem.in_table(position) ? problem.pairs - pair : 0;
  const std::int64_t column = How == Access::kAny ? table.column : 1;
  const std::int64_t cos_at = (position * table.row) + (pair * column);
  const std::int64_t sin_at = cos_at + (problem.pairs * column);
  Angles angles;
  const auto convert = [&](const auto& cos, const auto& sin) {
    cos.to(angles.cos);
    sin.to(angles.sin);
  };
  if (count > 0 && table.dtype == DType::kFloat32) {
    convert(load<float, How>(table, cos_at, count), load<float, How>(table, sin_at, count));
  } else if (count > 0 && table.dtype == problem.q.dtype) {
    convert(load<Element, How>(table, cos_at, count), load<Element, How>(table, sin_at, count));
  } else {
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      const bool exists = How == Access::kAny && i < count;
      angles.cos[i] = exists ? load_float(table, cos_at + (i * column)) : NAN;
      angles.sin[i] = exists ? load_float(table, sin_at + (i * column)) : NAN;
    }
  }
  return angles;
}

template <bool Interleaved, class Element>
TW_DEVICE void rotate(Chunk<Element> (&chunks)[2], const Angles& angles) {
  float values[2][kChunkSize];
  TW_UNROLL for (int i = 0; i < 2; ++i) chunks[i].to(values[i]);
  TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
    const int a = Interleaved ? 2 * i : i;
    const int b = a + (Interleaved ? 1 : kChunkSize);
    rotate_pair(values[a / kChunkSize][a % kChunkSize], values[b / kChunkSize][b % kChunkSize],
                angles.cos[i], angles.sin[i]);
  }
  TW_UNROLL for (int i = 0; i < 2; ++i) chunks[i] = Chunk<Element>::from(values[i]);
}

/// A head from the thread's first pair on.
struct HeadPart {
  void* data;
  std::int64_t column;
};

template <class Element, bool Interleaved, Access How>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ RopeParams params) {
  constexpr int kHeads = heads_of(How);
  const RopeProblem& problem = params.problem;
  const auto index = static_cast<int>((blockIdx.x * kThreads) + threadIdx.x);
  const int row = index / params.row_chunks;
  const int token = row / params.head_groups;
  const int first_head = row % params.head_groups * kHeads;
  const int pair = index % params.row_chunks * kChunkSize;
  const int left = problem.pairs - pair;
  const int counts[2] = {Interleaved ? 2 * left : left,
                         Interleaved ? (2 * left) - kChunkSize : left};
  const int apart = Interleaved ? kChunkSize : problem.pairs;

  HeadPart parts[kHeads];
  TW_UNROLL for (int h = 0; h < kHeads; ++h) {
    const int head = min(first_head + h, problem.heads() - 1);
    const Strided& tensor = problem.tensor_of(head);
    parts[h] = {static_cast<Element*>(tensor.data) + problem.pair_at(token, head, pair),
                How == Access::kAny ? tensor.column : 1};
  }
  pdl_prologue();
  if (token >= problem.tokens) return;

  const std::int64_t position = problem.positions.at(token);
  Chunk<Element> chunks[kHeads][2];
  TW_UNROLL for (int h = 0; h < kHeads; ++h) {
    TW_UNROLL for (int i = 0; i < 2; ++i) {
      chunks[h][i] = load<Element, How>(parts[h], i * apart * parts[h].column, counts[i]);
    }
  }
  const Angles angles = load_angles<Element, How>(problem, position, pair);

  TW_UNROLL for (int h = 0; h < kHeads; ++h) {
    if (h > 0 && first_head + h >= problem.heads()) break;
    rotate<Interleaved>(chunks[h], angles);
    TW_UNROLL for (int i = 0; i < 2; ++i) {
      if constexpr (How == Access::kAny) {
        chunks[h][i].store(parts[h], i * apart * parts[h].column, counts[i]);
      } else {
        *reinterpret_cast<Chunk<Element>*>(static_cast<Element*>(parts[h].data) + (i * apart)) =
            chunks[h][i];
      }
    }
  }
}

Access access_for(const RopeProblem& problem, const Target& target) {
  const auto fits = [](const Strided& tensor) {
    return tensor.data == nullptr ||
           has_vector_rows(tensor.data, tensor.column, {tensor.head, tensor.row});
  };
  const Matrix& table = problem.cos_sin;
  const bool aligned = problem.pairs % kChunkSize == 0 && problem.offset % kChunkSize == 0 &&
                       fits(problem.q) && fits(problem.k) &&
                       has_vector_rows(table.data, table.column, {table.row}) &&
                       (table.dtype == DType::kFloat32 || table.dtype == problem.q.dtype);
  if (!aligned) return Access::kAny;
  const double threads = 1.0 * problem.tokens * problem.heads() * problem.pairs / kChunkSize;
  return threads > 1024.0 * target.processors ? Access::kManyVectors : Access::kVectors;
}

template <class Element, bool Interleaved>
auto kernel_for(Access access) {
  if (access == Access::kAny) return rope_kernel<Element, Interleaved, Access::kAny>;
  return access == Access::kVectors ? rope_kernel<Element, Interleaved, Access::kVectors>
                                    : rope_kernel<Element, Interleaved, Access::kManyVectors>;
}

template <class Element>
auto kernel_for(const RopeProblem& problem, Access access) {
  return problem.interleaved ? kernel_for<Element, true>(access)
                             : kernel_for<Element, false>(access);
}

class RopeOperator final : public RowOperator<RopeProblem> {
 public:
  RopeOperator() : RowOperator({.name = "portable.rope", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const RopeProblem& problem, const Target& /*target*/) const override {
    return microseconds_to_move(4.0 * problem.tokens * problem.heads() * problem.pairs *
                                size_of(problem.q.dtype));
  }

  [[nodiscard]] std::string_view refusal(const RopeProblem& problem,
                                         const Target& target) const override {
    const double chunks =
        1.0 * problem.tokens * problem.heads() * ceil_div(problem.pairs, kChunkSize);
    return chunks > kMaxLength ? "turns at most 2^33 pairs" : RowOperator::refusal(problem, target);
  }

  void run(const RopeProblem& problem, const Launch& launch) const override {
    const Access access = access_for(problem, launch.target);
    auto* kernel = kernel_for<float>(problem, access);
    if (problem.q.dtype == DType::kFloat16) kernel = kernel_for<Half>(problem, access);
    if (problem.q.dtype == DType::kBFloat16) kernel = kernel_for<BFloat16>(problem, access);
    const Divisor row_chunks(ceil_div(problem.pairs, kChunkSize));
    const Divisor head_groups(ceil_div(problem.heads(), heads_of(access)));
    const int threads = problem.tokens * head_groups.value() * row_chunks.value();
    launch_with_pdl(kernel, grid_of(ceil_div(threads, kThreads), kThreads), launch,
                    {.problem = problem, .row_chunks = row_chunks, .head_groups = head_groups});
  }
};

}  // namespace

void add_portable_operators(OperatorList<RopeProblem>& list) {
  list.push_back(std::make_unique<RopeOperator>());
}

}  // namespace tilewright::cuda
