// Warpgroup instructions (sm_90a): the asynchronous 64 x N MMA, and register budgets.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright::ptx {

template <int Registers>
TW_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
TW_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Between ordinary use of a register and a wgmma that names it.
TW_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TW_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Returns when all but the latest `Pending` committed groups have ended.
template <int Pending>
TW_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// The compiler takes a wgmma's result to be ready at once. These emit nothing, but stop it from
/// moving work on the registers across the fence or wait beside them.
template <int Count>
TW_DEVICE void pin(float (&registers)[Count]) {
  TW_UNROLL for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int Count>
TW_DEVICE void pin(std::uint32_t (&registers)[Count]) {
  TW_UNROLL for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

/// Starts a new life for registers that the next wgmma overwrites, so that no copies are kept.
template <int Count>
TW_DEVICE void discard(float (&registers)[Count]) {
  TW_UNROLL for (int i = 0; i < Count; ++i) asm volatile("" : "=f"(registers[i]));
}

template <int Count>
TW_DEVICE void discard(std::uint32_t (&registers)[Count]) {
  TW_UNROLL for (int i = 0; i < Count; ++i) asm volatile("" : "=r"(registers[i]));
}

/// d = a b, or d += a b, over 32 bytes of K. `a` is four registers or a descriptor, and `b` is a
/// descriptor. An operand has K contiguous unless it is transposed, which only 16-bit ones can
/// be. Sums of int8 wrap.
template <int N>
struct Wgmma;

// An asm statement cannot expand an array, so each width spells out its registers.
// clang-format off
#define TW_BIND(AS, i) AS(d[i]), AS(d[(i) + 1]), AS(d[(i) + 2]), AS(d[(i) + 3]), \
                       AS(d[(i) + 4]), AS(d[(i) + 5]), AS(d[(i) + 6]), AS(d[(i) + 7])
#define TW_OUTPUTS_16(AS) TW_BIND(AS, 0)
#define TW_OUTPUTS_32(AS) TW_OUTPUTS_16(AS), TW_BIND(AS, 8)
#define TW_OUTPUTS_48(AS) TW_OUTPUTS_32(AS), TW_BIND(AS, 16)
#define TW_OUTPUTS_64(AS) TW_OUTPUTS_48(AS), TW_BIND(AS, 24)
#define TW_OUTPUTS_80(AS) TW_OUTPUTS_64(AS), TW_BIND(AS, 32)
#define TW_OUTPUTS_96(AS) TW_OUTPUTS_80(AS), TW_BIND(AS, 40)
#define TW_OUTPUTS_112(AS) TW_OUTPUTS_96(AS), TW_BIND(AS, 48)
#define TW_OUTPUTS_128(AS) TW_OUTPUTS_112(AS), TW_BIND(AS, 56)
#define TW_OUTPUTS_144(AS) TW_OUTPUTS_128(AS), TW_BIND(AS, 64)
#define TW_OUTPUTS_160(AS) TW_OUTPUTS_144(AS), TW_BIND(AS, 72)
#define TW_OUTPUTS_176(AS) TW_OUTPUTS_160(AS), TW_BIND(AS, 80)
#define TW_OUTPUTS_192(AS) TW_OUTPUTS_176(AS), TW_BIND(AS, 88)
#define TW_OUTPUTS_208(AS) TW_OUTPUTS_192(AS), TW_BIND(AS, 96)
#define TW_OUTPUTS_224(AS) TW_OUTPUTS_208(AS), TW_BIND(AS, 104)
#define TW_OUTPUTS_240(AS) TW_OUTPUTS_224(AS), TW_BIND(AS, 112)
#define TW_OUTPUTS_256(AS) TW_OUTPUTS_240(AS), TW_BIND(AS, 120)

#define TW_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TW_NAMES_32 TW_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TW_NAMES_48 TW_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TW_NAMES_64 TW_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TW_NAMES_80 TW_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TW_NAMES_96 TW_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TW_NAMES_112 TW_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define TW_NAMES_128 TW_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define TW_NAMES_144 TW_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define TW_NAMES_160 TW_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define TW_NAMES_176 TW_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TW_NAMES_192 TW_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TW_NAMES_208 TW_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define TW_NAMES_224 TW_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define TW_NAMES_240 TW_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define TW_NAMES_256 TW_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define TW_WGMMA(N, AS, TYPES, ADD, OPERANDS, ...)                                                \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #ADD ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" TW_NAMES_##N "}, " OPERANDS ";\n}" \
               : TW_OUTPUTS_##N(AS)                                                               \
               : "r"(static_cast<int>(add)), "l"(b), __VA_ARGS__)

#define TW_WGMMA_16_BIT(N, ...)                                            \
  if constexpr (IsHalf) TW_WGMMA(N, "+f", "k16.f32.f16.f16", __VA_ARGS__); \
  else TW_WGMMA(N, "+f", "k16.f32.bf16.bf16", __VA_ARGS__)

#define TW_WGMMA_FLOAT8(N, ...)                                                           \
  if constexpr (AIsE4M3 && BIsE4M3) TW_WGMMA(N, "+f", "k32.f32.e4m3.e4m3", __VA_ARGS__);  \
  else if constexpr (AIsE4M3) TW_WGMMA(N, "+f", "k32.f32.e4m3.e5m2", __VA_ARGS__);        \
  else if constexpr (BIsE4M3) TW_WGMMA(N, "+f", "k32.f32.e5m2.e4m3", __VA_ARGS__);        \
  else TW_WGMMA(N, "+f", "k32.f32.e5m2.e5m2", __VA_ARGS__)

// The arguments after N number the inputs, which follow the N / 2 outputs.
#define TW_DEFINE_WGMMA(N, ADD, B, I0, I1, I2, I3, I4)                                            \
  template <>                                                                                     \
  struct Wgmma<N> {                                                                               \
    template <bool IsHalf, bool TransposedB, bool TransposedA = false>                            \
    static TW_DEVICE void issue(float* d, std::uint64_t a, std::uint64_t b, bool add) {           \
      TW_WGMMA_16_BIT(N, ADD, "%" #I0 ", %" #B ", add, 1, 1, %" #I1 ", %" #I2,                    \
                      "l"(a), "n"(TransposedA ? 1 : 0), "n"(TransposedB ? 1 : 0));                \
    }                                                                                             \
    template <bool IsHalf, bool TransposedB>                                                      \
    static TW_DEVICE void issue(float* d, const std::uint32_t* a, std::uint64_t b, bool add) {    \
      TW_WGMMA_16_BIT(N, ADD,                                                                     \
                      "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #B ", add, 1, 1, %" #I4,      \
                      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(TransposedB ? 1 : 0));      \
    }                                                                                             \
    template <bool AIsE4M3, bool BIsE4M3>                                                         \
    static TW_DEVICE void issue_float8(float* d, std::uint64_t a, std::uint64_t b, bool add) {    \
      TW_WGMMA_FLOAT8(N, ADD, "%" #I0 ", %" #B ", add, 1, 1", "l"(a));                            \
    }                                                                                             \
    template <bool AIsE4M3, bool BIsE4M3>                                                         \
    static TW_DEVICE void issue_float8(float* d, const std::uint32_t* a, std::uint64_t b,         \
                                       bool add) {                                                \
      TW_WGMMA_FLOAT8(N, ADD, "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #B ", add, 1, 1",     \
                      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                \
    }                                                                                             \
    static TW_DEVICE void issue_int8(std::uint32_t* d, std::uint64_t a, std::uint64_t b,          \
                                     bool add) {                                                  \
      TW_WGMMA(N, "+r", "k32.s32.s8.s8", ADD, "%" #I0 ", %" #B ", add", "l"(a));                  \
    }                                                                                             \
  }

TW_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14);
TW_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22);
TW_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30);
TW_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38);
TW_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46);
TW_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54);
TW_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62);
TW_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70);
TW_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78);
TW_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86);
TW_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94);
TW_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102);
TW_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110);
TW_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118);
TW_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126);
TW_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134);
// clang-format on

}  // namespace tilewright::ptx
