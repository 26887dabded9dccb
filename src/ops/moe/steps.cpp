#include "ops/moe/steps.h"

#include <algorithm>
#include <utility>

#include "core/argument.h"
#include "ops/gemm/scales.h"

namespace tilewright {
namespace {

/// A matrix with a row for each choice, before it has an address. Rows are aligned to 16 bytes.
struct Buffer {
  int rows, columns;
  DType dtype;

  [[nodiscard]] std::int64_t row_bytes() const {
    return round_up(std::int64_t{columns} * size_of(dtype), std::int64_t{16});
  }
  [[nodiscard]] std::size_t bytes() const { return rows * row_bytes(); }
  [[nodiscard]] Matrix at(void* address) const {
    return {.data = address,
            .row = rows > 1 ? row_bytes() / size_of(dtype) : 0,
            .column = columns > 1 ? 1 : 0,
            .dtype = dtype};
  }
};

Buffer scales_for(const Buffer& values, int block) {
  return {.rows = values.rows,
          .columns = scale_blocks(values.columns, block),
          .dtype = DType::kFloat32};
}

OperandScale by_row(const Matrix& scales) {
  return {.data = scales.data, .mn = scales.row, .k = scales.column};
}

}  // namespace

MoeSteps::MoeSteps(const MoeProblem& problem, std::uintptr_t base, Tokens where)
    : MoeProblem(problem) {
  const auto take = [&](std::size_t size) {
    void* address = reinterpret_cast<void*>(base + bytes);
    bytes += round_up(size, kAlignment);
    return address;
  };
  const int rows = up.rows;
  const bool fp8 = is_fp8(up.a.dtype);
  const Buffer tokens{.rows = rows, .columns = up.k, .dtype = up.a.dtype};
  const Buffer hidden{.rows = rows, .columns = down.k, .dtype = down.a.dtype};
  const Buffer results{.rows = rows, .columns = down.columns, .dtype = combine.out.dtype};

  gather.offsets = static_cast<std::int32_t*>(take(gather.experts * sizeof(std::int32_t)));
  up.offsets = down.offsets = {.data = gather.offsets, .row = gather.experts > 1 ? 1 : 0};
  combine.row_of_choice = gather.row_of_choice =
      static_cast<std::int32_t*>(take(rows * sizeof(std::int32_t)));

  down.a = up.out = hidden.at(take(hidden.bytes()));
  if (where == Tokens::kCopied) {
    // The first GEMM is done with the tokens before the second writes its results.
    void* ends = take(std::max(tokens.bytes(), results.bytes()));
    up.a = gather.rows = tokens.at(ends);
    combine.rows = down.out = results.at(ends);
  } else {
    combine.rows = down.out = results.at(take(results.bytes()));
    up.a_rows = gather.token_of_row = static_cast<std::int32_t*>(take(rows * sizeof(std::int32_t)));
    gather.rows =
        fp8 ? tokens.at(take(gather.tokens * tokens.row_bytes())) : Matrix{.dtype = gather.x.dtype};
    up.a = fp8 ? gather.rows : gather.x;
  }

  // An expert's result may overflow fp16 although its share does not, so it is weighted first.
  if (results.dtype == DType::kFloat16) {
    gather.weights = std::exchange(combine.weights, {});
    down.row_weights = gather.row_weights = static_cast<float*>(take(rows * sizeof(float)));
  }
  if (!fp8) return;

  gather.block = up.a_block = up.b_block;
  down.a_block = down.b_block;
  const Buffer token_scales = scales_for(tokens, up.a_block);
  const Buffer hidden_scales = scales_for(hidden, down.a_block);
  gather.scales = token_scales.at(take(token_scales.bytes()));
  up.a_scale = by_row(gather.scales);
  up.rounding = {.scale = hidden_scales.at(take(hidden_scales.bytes())),
                 .from = gather.x.dtype,
                 .block = down.a_block};
  if (down.k > 0) down.a_scale = by_row(up.rounding.scale);
}

}  // namespace tilewright
