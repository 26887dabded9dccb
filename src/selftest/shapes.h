// What the self-test's cases and kernels agree on.
//
//     stage     left                          right            result
//     QK        Q [kRows, dim]                K [kKeys, dim]   scores [kRows, kKeys]
//     softmax   scores [kRows, kSoftmaxKeys]  none             probabilities, of that shape
//     PV        P [kRows, kKeys]              V [kKeys, dim]   output [kRows, dim]
#pragma once

namespace tilewright::stages {

inline constexpr int kRows = 128;
inline constexpr int kKeys = 128;

/// The softmax walks over several KV blocks, so that a row's maximum can move.
inline constexpr int kSoftmaxKeys = 3 * kKeys;

/// Turns a score into a logit. As a power of two it leaves huge scores exact.
inline constexpr float kScale = 0.125F;

/// fp16 is laid out as bf16 is, so its GEMMs are built for this head dim alone.
inline constexpr int kHalfDim = 128;

}  // namespace tilewright::stages
