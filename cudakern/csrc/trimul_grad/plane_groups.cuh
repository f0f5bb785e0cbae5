// Moves a warp's 16 pairs between planes in global memory and its registers, 32 channels at a time.
// Channels past the width read as zero and are not written.
//
// In fp32, eight lanes take a sector. In bf16, a quad takes eight pairs of one channel, and
// movmatrix transposes them.
#pragma once

#include "cute/arch/copy_sm75.hpp"
#include "pairwise/norm_backward.cuh"
#include "trimul_grad/streamed.hpp"

namespace cudakern::trimul_grad {

template <class Stored>
class PlaneGroups {
  static constexpr bool kIsFp32 = sizeof(Stored) == 4;
  static constexpr int kRun = planes_run(kIsFp32);
  static constexpr int kLines = kIsFp32 ? 8 : 4;  // the planes that a thread touches in a group

 public:
  /// A word for each line and each eight pairs.
  using Bits = cute::array<uint32_t, 2 * kLines>;

  CUTLASS_DEVICE PlaneGroups(const PairTensor& planes, const PairCoord& coord) : planes_(planes) {
    int channel = channel_at(kIsFp32 ? 2 * quad_lane() : pair_in_warp(0), kRun);
    int pair = coord.pair + (kIsFp32 ? pair_in_warp(0) : 2 * quad_lane());
    first_ = planes.data + coord.item * planes.item + channel * planes.channel +
             int64_t{pair} * sizeof(Stored);
    remaining_ = planes.width - channel;
  }

  CUTLASS_DEVICE Bits fetch(int group) const {
    Bits bits{};
    for_each_line(group, [&](int i, const char* at, bool is_inside) {
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.u32 %0, [%2];"
          "@p ld.global.u32 %1, [%2 + %4]; }"
          : "+r"(bits[2 * i]), "+r"(bits[2 * i + 1])
          : "l"(at), "r"(int{is_inside}), "n"(8 * sizeof(Stored)));
    });
    return bits;
  }

  static CUTLASS_DEVICE Groups widen(const Bits& bits) {
    Groups values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      if constexpr (kIsFp32) {
        values[i % 2][i / 2] = __uint_as_float(bits[i]);
      } else {
        float2 vec2 = widen_pair<Stored>(transposed(bits[i]));
        values[i % 2][i / 2 * 2] = vec2.x, values[i % 2][i / 2 * 2 + 1] = vec2.y;
      }
    }
    return values;
  }

  CUTLASS_DEVICE void store(int group, const Groups& values, bool is_wanted) const {
    auto word = [&](int second, int i) {
      if constexpr (kIsFp32) {
        return __float_as_uint(values[second][i]);
      } else {
        return transposed(round_pair<Stored>(values[second][2 * i], values[second][2 * i + 1]));
      }
    };
    for_each_line(group, [&](int i, const char* at, bool is_inside) {
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.u32 [%2], %0;"
          "@p st.global.u32 [%2 + %4], %1; }" ::"r"(word(0, i)),
          "r"(word(1, i)), "l"(at), "r"(int{is_inside && is_wanted}), "n"(8 * sizeof(Stored)));
    });
  }

 private:
  static CUTLASS_DEVICE uint32_t transposed(uint32_t word) {
    cute::SM75_U32x1_MOVM_T::copy(word, word);
    return word;
  }

  /// A line's channel, from the thread's first.
  static CUTLASS_DEVICE constexpr int channel_of(int line) {
    return channel_at(kIsFp32 ? line / 2 * 8 + line % 2 : 8 * line, kRun);
  }

  template <class Body>
  CUTLASS_DEVICE void for_each_line(int group, Body body) const {
    const char* at = first_ + group * kGroupChannels * planes_.channel;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kLines; ++i) {
      asm volatile("" : "+l"(at));  // otherwise each line's offset would be kept in registers
      body(i, at, group * kGroupChannels + channel_of(i) < remaining_);
      at += (channel_of(i + 1) - channel_of(i)) * planes_.channel;
    }
  }

  const PairTensor& planes_;
  const char* first_;
  int remaining_;
};

}  // namespace cudakern::trimul_grad
