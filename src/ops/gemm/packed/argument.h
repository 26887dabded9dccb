// The weights of a product, as its caller gives them: a tensor, or packed weights in its place.
#pragma once

#include <optional>

#include "core/argument.h"
#include "ops/gemm/packed/layout.h"
#include "tilewright/packed_weights.h"

namespace tilewright {

/// An argument's name, and those of its tensors when it is packed.
struct WeightNames {
  const char *whole, *codes, *scales, *zeros, *global_scale, *order;
};

/// Checks that the tensors of packed weights agree with one another, and then lets them pass for
/// one tensor, so that the rules for shapes are written once. It refers to its arguments.
class WeightsArgument {
 public:
  WeightsArgument(const Call& call, const WeightNames& names, const TensorView& plain,
                  const std::optional<PackedWeights>& packed)
      : tensor_(packed ? read(call, names, plain, *packed) : call.input(names.whole, plain)) {}
  WeightsArgument(const WeightsArgument&) = delete;
  WeightsArgument& operator=(const WeightsArgument&) = delete;

  [[nodiscard]] bool is_packed() const { return packed_.has_value(); }

  /// For packed weights, only its name and its shape count: [N,K] or [E,N,K].
  [[nodiscard]] const Argument& tensor() const { return tensor_; }

  /// The tensor, or the codes.
  [[nodiscard]] Matrix matrix() const { return packed_ ? packed_->codes : tensor_.matrix(); }
  [[nodiscard]] Packing packing() const { return packed_ ? packed_->packing : Packing{}; }

 private:
  struct Packed {
    TensorView shape;
    Matrix codes;
    Packing packing;
  };

  Argument read(const Call& call, const WeightNames& names, const TensorView& plain,
                const PackedWeights& weights);

  std::optional<Packed> packed_;
  Argument tensor_;
};

}  // namespace tilewright
