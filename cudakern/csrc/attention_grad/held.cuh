// The lines that a warpgroup holds in registers, 64 positions of one row, and their gradients.
//
// A thread has two positions, as it has two queries in attention/softmax.cuh.
#pragma once

#include "attention/softmax.cuh"
#include "attention_grad/fused.hpp"
#include "core/prefetch.cuh"
#include "pairwise/fragment.cuh"

namespace cudakern::attention_grad {

CUTLASS_DEVICE int warpgroup_thread() { return threadIdx.x % kWarpgroupThreads; }

/// Within its warpgroup's tile.
CUTLASS_DEVICE int own_position(int second) {
  return warpgroup_thread() / 32 * 16 + threadIdx.x % 32 / 4 + 8 * second;
}

/// One warpgroup's tile of one row.
struct Place {
  Item item;
  int row, tile;

  CUTLASS_DEVICE int position(int second) const {
    return tile * kTileQueries + own_position(second);
  }

  CUTLASS_DEVICE char* line(const HeadTensor& of, int position) const {
    char* at = of.data + of.offset(item.batch, row, item.head, position);
    __builtin_assume(__isGlobal(at));
    return at;
  }

  CUTLASS_DEVICE bool has(const Params& p, Input input, int position) const {
    return row < p.gradient.rows && position < p.positions(input);
  }

  /// Half of the warpgroup takes each input.
  CUTLASS_DEVICE void prefetch(const Params& p, Input one, Input other) const {
    int position = tile * kTileQueries + warpgroup_thread() % kTileQueries;
    if (!has(p, one, position)) return;
    bool is_first = warpgroup_thread() < kTileQueries;
    prefetch_line(is_first ? line(p.input(one), position) : line(p.input(other), position));
  }
};

/// Where a thread's share of the A operand is in memory. It is zero past the width. Outside the
/// tensor it has a nearby line, whose results are dropped.
template <class Element>
class OwnLines {
 public:
  OwnLines() = default;

  CUTLASS_DEVICE OwnLines(const Params& p, Input input, Place place) : p_(&p), input_(input) {
    place.row = min(place.row, p.gradient.rows - 1);
    first_ = place.line(p.input(input), min(place.position(0), p.positions(input) - 1)) +
             threadIdx.x % 4 * 4;
    step_ = place.position(1) < p.positions(input) ? 8 : 0;
  }

  /// Only with zeros.
  CUTLASS_DEVICE void fill(uint32_t) { is_zero_ = true; }

  /// For kBytes of each line, from byte `first` on.
  template <int kBytes>
  CUTLASS_DEVICE auto load(int first = 0) const {
    cute::array<uint32_t, kBytes / 8> words;
    const char* starts[] = {first_ + first, first_ + first + step_ * p_->input(input_).position};
    int bytes = is_zero_ ? 0 : p_->gradient.width * int(sizeof(Element)) - first;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < words.size(); ++i) {
      // Predicated in PTX, since the compiler would jump around the loads.
      asm volatile("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.u32 %0, [%1]; }"
                   : "+r"(words[i] = 0)
                   : "l"(starts[i % 2] + i / 2 * 16), "r"(i / 2 * 4),
                     "r"(bytes / 4 - pairwise::quad_lane()));
    }
    return words;
  }

 private:
  const Params* p_;
  Input input_;
  const char* first_;
  int step_;  // to the thread's other position
  bool is_zero_ = false;
};

/// The same in registers.
template <class Element, int kWidth>
struct Held : cute::array<uint32_t, kWidth * sizeof(Element) / 8> {
  Held() = default;
  CUTLASS_DEVICE Held(const Params& p, Input input, const Place& place)
      : Held::array(OwnLines<Element>(p, input, place).template load<kWidth * sizeof(Element)>()) {}
};

/// `pair(second, i)` gives the two channels that start at Gpu::channel_of(i).
template <class Gpu, class Pair>
CUTLASS_DEVICE void store_gradient(const Params& p, Input input, const HeadTensor& to,
                                   const Place& place, Pair pair) {
  auto store = [&](auto element) {
    using Stored = decltype(element);
    CUTLASS_PRAGMA_UNROLL
    for (int second = 0; second < 2; ++second) {
      auto* line = reinterpret_cast<Stored*>(place.line(to, place.position(second)));
      int width = place.has(p, input, place.position(second)) ? p.gradient.width : 0;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Gpu::kWidth / 8; ++i) {
        float2 own = pair(second, i);
        auto rounded = AlignedVector<Stored, 2>::round({own.x, own.y});
        if (int channel = Gpu::channel_of(i); channel < width) rounded.store(line + channel);
      }
    }
  };
  sizeof(typename Gpu::Element) == 4 || to.dtype == DType::f32 ? store(f32{})
                                                               : store(typename Gpu::Element{});
  __syncwarp();  // or ptxas takes the loop over items for divergent
}

/// A thread's share of a step of the packed bias, or of a part of its gradient.
CUTLASS_DEVICE float4* step_in_memory(char* tile, int half) {
  __builtin_assume(__isGlobal(tile));
  return reinterpret_cast<float4*>(tile + half * (kBiasTileBytes / 2)) + warpgroup_thread();
}

/// The weight of a logit, before any factor.
template <bool kIsNatural>
CUTLASS_DEVICE float weight_of(float logit, float shift) {
  return fast_exp2((logit - shift) * (kIsNatural ? kLog2E : 1));
}

}  // namespace cudakern::attention_grad
