// Causal attention on the CPU. With queries of zero, every visible key weighs the same, so each
// output is the mean of the values up to its position.
#include <tilewright/tilewright.h>

#include <exception>
#include <iostream>
#include <vector>

namespace tw = tilewright;

int main() try {
  std::vector<float> q{0, 0, 0, 0};
  std::vector<float> k{1, 2, 3, 4};
  std::vector<float> v{10, 20, 30, 40};
  std::vector<float> out(4);

  // One request and one head, with four rows of one element. For GPU memory, also pass
  // tw::Device::cuda(), and give the call a Context that names your stream.
  const auto view = [](std::vector<float>& data) {
    return tw::TensorView::contiguous(data.data(), tw::DType::kFloat32, {1, 1, 4, 1});
  };
  tw::attention(
      {.q = view(q), .k = view(k), .v = view(v), .out = view(out), .options = {.causal = true}});

  for (const float value : out) std::cout << value << '\n';  // 10, 15, 20, 25
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
