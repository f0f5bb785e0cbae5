// Attention's two kinds of product on wgmma, for a warpgroup's 64 queries and a step of 32 lines in
// shared memory. A line is one key or one value, and TMA swizzles over its bytes.
//
// The lines start `offset` bytes after `first`. A constant offset costs no instruction.
#pragma once

#include "attention/softmax.cuh"
#include "core/pairs.cuh"
#include "cute/arch/copy_sm75.hpp"
#include "cute/tensor.hpp"
#include "cutlass/arch/barrier.h"

namespace cudakern::attention {

/// Keeps the compiler from moving the registers' uses across this point.
template <class Value, size_t kCount, class... Others>
CUTLASS_DEVICE void pin(cute::array<Value, kCount>& values, Others&... others) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(values[i]);
  if constexpr (sizeof...(others) > 0) pin(others...);
}

template <class Element, int kWidth>
class WgmmaLines {
  using Major = cute::GMMA::Major;
  static constexpr int kLineBytes = kWidth * sizeof(Element);
  static constexpr bool kIsTf32 = sizeof(Element) == 4;

 public:
  /// Sixteen lines. The whole block calls this, and then synchronises.
  static CUTLASS_DEVICE void fill_with_ones(uint4 (&ones)[kLineBytes]) {
    uint32_t two = round_pair<Element>(1, 1);
    if (threadIdx.x < kLineBytes) ones[threadIdx.x] = {two, two, two, two};
    cutlass::arch::fence_view_async_shared();
  }

  /// A warpgroup's 64 lines as the A operand.
  static CUTLASS_DEVICE void load_held(uint32_t first, uint32_t* held) {
    int line = threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 16;
    int swizzle = line * kLineBytes / 128 % (kLineBytes / 16);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kLineBytes / 32; ++i, held += 4) {
      int vector = (2 * i + threadIdx.x / 16 % 2) ^ swizzle;
      auto* from = static_cast<const cute::uint128_t*>(
          __cvta_shared_to_generic(first + line * kLineBytes + 16 * vector));
      cute::SM75_U32x4_LDSM_N::copy(*from, held[0], held[1], held[2], held[3]);
    }
  }

  /// The products of `held` with each line, of one step or of two.
  template <size_t kCount>
  static CUTLASS_DEVICE void multiply(const uint32_t* held, uint32_t first, int offset,
                                      cute::array<float, kCount>& logits) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kLineBytes / 32; ++i) {
      wgmma<Major::K>(held + 4 * i, descriptor(first / 16 + (offset + 32 * i) / 16), logits.data(),
                      i > 0, std::make_index_sequence<kCount>{});
    }
  }

  /// Adds the weighted lines. Any sums past kWidth read the `ones`, and so are the weights' totals.
  /// In TF32, the lines are transposed and have ones of their own: see tiles.hpp.
  template <size_t kCount>
  static CUTLASS_DEVICE void add_weighted(const uint32_t* weights, uint32_t first, int offset,
                                          uint32_t ones, cute::array<float, kCount>& sums) {
    // The distance to the ones, in the upper half of the word, falls as the address rises.
    constexpr bool kReadsOnes = !kIsTf32 && kCount > kWidth / 2;
    constexpr uint32_t kUnit = kReadsOnes ? 1u - (1u << 16) : 1;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < sizeof(Element); ++i) {
      int own = offset + i * (kIsTf32 ? 32 : 16 * kLineBytes);
      uint32_t low = (kReadsOnes ? ones / 16 << 16 : 0) + first / 16 * kUnit + own / 16 * kUnit;
      wgmma<kIsTf32 ? Major::K : Major::MN>(weights + 4 * i, descriptor(low), sums.data(), true,
                                            std::make_index_sequence<kCount>{});
    }
  }

 private:
  static CUTLASS_DEVICE uint64_t descriptor(uint32_t low) {
    using cute::SM90::GMMA::LayoutType;
    constexpr auto kSwizzle = kLineBytes == 128  ? LayoutType::B128
                              : kLineBytes == 64 ? LayoutType::B64
                                                 : LayoutType::B32;
    constexpr uint64_t kEightLines = 8 * kLineBytes / 16;
    return uint64_t(kSwizzle) << 62 | kEightLines << 32 | low;
  }

  template <Major kMajor, size_t... kEach>
  static CUTLASS_DEVICE void wgmma(const uint32_t* a, uint64_t b, float* sums, bool adds,
                                   std::index_sequence<kEach...>) {
    using namespace cute;
    using Operand = std::conditional_t<kIsTf32, tfloat32_t, Element>;
    using Tile = Shape<_64, Int<2 * sizeof...(kEach)>, Int<32 / sizeof(Element)>>;
    using Op = decltype(GMMA::rs_op_selector<Operand, Operand, float, Tile, Major::K, kMajor>());
    Op::fma(a[0], a[1], a[2], a[3], b, sums[kEach]...,
            adds ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero);
  }
};

}  // namespace cudakern::attention
