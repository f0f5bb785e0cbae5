// A 16-bit wgmma of any width from 72 to 248, with a K-major B. CuTe has these only in a header
// that takes as long to compile as a whole variant.
#pragma once

#include "core/element.cuh"
#include "cutlass/detail/helper_macros.hpp"

// Applies F to the numbers of each four accumulators among the instruction's operands.
#define CUDAKERN_SUMS_8(F) F(3, 4, 5, 6)
#define CUDAKERN_SUMS_16(F) CUDAKERN_SUMS_8(F), F(7, 8, 9, 10)
#define CUDAKERN_SUMS_24(F) CUDAKERN_SUMS_16(F), F(11, 12, 13, 14)
#define CUDAKERN_SUMS_32(F) CUDAKERN_SUMS_24(F), F(15, 16, 17, 18)
#define CUDAKERN_SUMS_40(F) CUDAKERN_SUMS_32(F), F(19, 20, 21, 22)
#define CUDAKERN_SUMS_48(F) CUDAKERN_SUMS_40(F), F(23, 24, 25, 26)
#define CUDAKERN_SUMS_56(F) CUDAKERN_SUMS_48(F), F(27, 28, 29, 30)
#define CUDAKERN_SUMS_64(F) CUDAKERN_SUMS_56(F), F(31, 32, 33, 34)
#define CUDAKERN_SUMS_72(F) CUDAKERN_SUMS_64(F), F(35, 36, 37, 38)
#define CUDAKERN_SUMS_80(F) CUDAKERN_SUMS_72(F), F(39, 40, 41, 42)
#define CUDAKERN_SUMS_88(F) CUDAKERN_SUMS_80(F), F(43, 44, 45, 46)
#define CUDAKERN_SUMS_96(F) CUDAKERN_SUMS_88(F), F(47, 48, 49, 50)
#define CUDAKERN_SUMS_104(F) CUDAKERN_SUMS_96(F), F(51, 52, 53, 54)
#define CUDAKERN_SUMS_112(F) CUDAKERN_SUMS_104(F), F(55, 56, 57, 58)
#define CUDAKERN_SUMS_120(F) CUDAKERN_SUMS_112(F), F(59, 60, 61, 62)
#define CUDAKERN_SUMS_128(F) CUDAKERN_SUMS_120(F), F(63, 64, 65, 66)
#define CUDAKERN_SUMS_136(F) CUDAKERN_SUMS_128(F), F(67, 68, 69, 70)
#define CUDAKERN_SUMS_144(F) CUDAKERN_SUMS_136(F), F(71, 72, 73, 74)
#define CUDAKERN_SUMS_152(F) CUDAKERN_SUMS_144(F), F(75, 76, 77, 78)
#define CUDAKERN_SUMS_160(F) CUDAKERN_SUMS_152(F), F(79, 80, 81, 82)
#define CUDAKERN_SUMS_168(F) CUDAKERN_SUMS_160(F), F(83, 84, 85, 86)
#define CUDAKERN_SUMS_176(F) CUDAKERN_SUMS_168(F), F(87, 88, 89, 90)
#define CUDAKERN_SUMS_184(F) CUDAKERN_SUMS_176(F), F(91, 92, 93, 94)
#define CUDAKERN_SUMS_192(F) CUDAKERN_SUMS_184(F), F(95, 96, 97, 98)
#define CUDAKERN_SUMS_200(F) CUDAKERN_SUMS_192(F), F(99, 100, 101, 102)
#define CUDAKERN_SUMS_208(F) CUDAKERN_SUMS_200(F), F(103, 104, 105, 106)
#define CUDAKERN_SUMS_216(F) CUDAKERN_SUMS_208(F), F(107, 108, 109, 110)
#define CUDAKERN_SUMS_224(F) CUDAKERN_SUMS_216(F), F(111, 112, 113, 114)
#define CUDAKERN_SUMS_232(F) CUDAKERN_SUMS_224(F), F(115, 116, 117, 118)
#define CUDAKERN_SUMS_240(F) CUDAKERN_SUMS_232(F), F(119, 120, 121, 122)
#define CUDAKERN_SUMS_248(F) CUDAKERN_SUMS_240(F), F(123, 124, 125, 126)

#define CUDAKERN_OPERANDS(a, b, c, d) \
  "+f"(sums[a - 3]), "+f"(sums[b - 3]), "+f"(sums[c - 3]), "+f"(sums[d - 3])
// clang-format off
#define CUDAKERN_REGISTERS(a, b, c, d) %a, %b, %c, %d
// clang-format on
#define CUDAKERN_QUOTED(...) #__VA_ARGS__
#define CUDAKERN_TEXT(...) CUDAKERN_QUOTED(__VA_ARGS__)
#define CUDAKERN_WGMMA(n, type, is_m_major)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." #type "." #type " {" CUDAKERN_TEXT(CUDAKERN_SUMS_##n(             \
                   CUDAKERN_REGISTERS)) "}, %0, %1, p, 1, 1, " #is_m_major ", 0; }"         \
               : "+l"(a), "+l"(b), "+r"(accumulates), CUDAKERN_SUMS_##n(CUDAKERN_OPERANDS))
#define CUDAKERN_WIDTH(n)                                                          \
  if constexpr (kColumns == n && kIsF16 && kIsMMajor) CUDAKERN_WGMMA(n, f16, 1);   \
  if constexpr (kColumns == n && kIsF16 && !kIsMMajor) CUDAKERN_WGMMA(n, f16, 0);  \
  if constexpr (kColumns == n && !kIsF16 && kIsMMajor) CUDAKERN_WGMMA(n, bf16, 1); \
  if constexpr (kColumns == n && !kIsF16 && !kIsMMajor) CUDAKERN_WGMMA(n, bf16, 0)

namespace cudakern::matmul {

/// `a` and `b` are descriptors. It writes the first kColumns / 2 of a thread's `sums`.
template <class Element, int kColumns, bool kIsMMajor>
CUTLASS_DEVICE void narrow_wgmma(uint64_t a, uint64_t b, int accumulates, float* sums) {
  static_assert(kColumns % 8 == 0 && kColumns >= 72 && kColumns <= 248, "there is no such width");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kIsF16 = std::is_same_v<Element, f16>;
  // clang-format off
  CUDAKERN_WIDTH(72); CUDAKERN_WIDTH(80); CUDAKERN_WIDTH(88); CUDAKERN_WIDTH(96);
  CUDAKERN_WIDTH(104); CUDAKERN_WIDTH(112); CUDAKERN_WIDTH(120); CUDAKERN_WIDTH(128);
  CUDAKERN_WIDTH(136); CUDAKERN_WIDTH(144); CUDAKERN_WIDTH(152); CUDAKERN_WIDTH(160);
  CUDAKERN_WIDTH(168); CUDAKERN_WIDTH(176); CUDAKERN_WIDTH(184); CUDAKERN_WIDTH(192);
  CUDAKERN_WIDTH(200); CUDAKERN_WIDTH(208); CUDAKERN_WIDTH(216); CUDAKERN_WIDTH(224);
  CUDAKERN_WIDTH(232); CUDAKERN_WIDTH(240); CUDAKERN_WIDTH(248);
  // clang-format on
#endif
}

}  // namespace cudakern::matmul
