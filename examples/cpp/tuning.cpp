// Times the kernels for one product on the CPU, and makes plain calls of that size run the winner.
#include <tilewright/tilewright.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

namespace tw = tilewright;

int main() try {
  constexpr tw::DType kType = tw::DType::kFloat32;
  constexpr tw::GemmShape kShape{
      .m = 16, .n = 256, .k = 512, .b_column_major = true, .a = kType, .b = kType, .out = kType};

  const auto ones = [](std::vector<float>& data, std::int64_t rows, std::int64_t columns) {
    data.assign(static_cast<std::size_t>(rows * columns), 1.0F);
    return tw::TensorView::contiguous(data.data(), kType, {rows, columns});
  };
  std::vector<float> x;
  std::vector<float> weight;
  std::vector<float> out;
  const tw::GemmArguments arguments{.a = ones(x, kShape.m, kShape.k),
                                    .b = ones(weight, kShape.n, kShape.k).transposed(0, 1),
                                    .out = ones(out, kShape.m, kShape.n)};

  // On a GPU, also give the search a Context that names a stream of your own.
  const tw::SearchResult result = tw::search({arguments}, {.final_milliseconds = 20});
  if (!result.winner) return 1;
  const std::string winner = result.measurements[*result.winner].operator_name;

  const std::vector<tw::TuningEntry> entries{
      {.shape = kShape, .device = tw::tuning_name(tw::Device::cpu()), .operator_name = winner}};
  for (const tw::PassedOver& entry : tw::install_tuning(entries)) std::cerr << entry.reason << '\n';

  tw::gemm(arguments);
  std::cout << winner << " won\n"
            << tw::get_operators(arguments).front().name << " gives " << out.front()
            << '\n';  // 512
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
