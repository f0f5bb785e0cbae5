// Moves a thread's share of its two pairs between global memory and registers.
//
// The unit is a group: 32 channels of one pair, of which a thread has 8, in the order of
// channel_at(). Channels past the width read as zero and are not written.
#pragma once

#include "core/prefetch.cuh"
#include "cute/arch/copy_sm75.hpp"
#include "pairwise/fragment.cuh"

namespace cudakern::pairwise {

using Group = cute::array<float, 8>;

/// The addresses of a thread's two pairs in one tensor.
struct PairPointers {
  const PairTensor& pairs;
  char* starts[2];

  CUTLASS_DEVICE PairPointers(const PairTensor& of, const Grid& grid, const PairCoord& coord)
      : pairs(of),
        starts{of.data + coord.offset<uint32_t>(grid, of, pair_in_warp(0)),
               of.data + coord.offset<uint32_t>(grid, of, pair_in_warp(1))} {}

  /// In a band's matrix, from the warp's first pair.
  CUTLASS_DEVICE PairPointers(const PairTensor& of, unsigned first) : pairs(of) {
    for (int i : {0, 1})
      starts[i] = of.data + uint64_t{first + pair_in_warp(i)} * uint32_t(of.column);
  }
};

// These accesses are predicated in PTX, since the compiler would turn some of the guards into
// jumps. The L2 cache policies are in Hopper's encoding, so portable code leaves them out.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define CUDAKERN_HINTED(access, operands) access ".L2::cache_hint.v4.u32 " operands ", %5"
#else
#define CUDAKERN_HINTED(access, operands) access ".v4.u32 " operands
#endif

CUTLASS_DEVICE uint4 load_vector(const void* at, uint64_t policy, bool is_wanted) {
  uint4 bits{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0;\n" CUDAKERN_HINTED(
                   "@p ld.global", "{%0, %1, %2, %3}, [%4]") "; }"
               : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
               : "l"(at), "l"(policy), "r"(int{is_wanted}));
  return bits;
}

CUTLASS_DEVICE void store_vector(void* at, uint4 bits, uint64_t policy, bool is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0;\n" CUDAKERN_HINTED(
                   "@p st.global", "[%0], {%1, %2, %3, %4}") "; }" ::"l"(at),
               "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "l"(policy),
               "r"(int{is_wanted}));
}

/// Accesses of 16 bytes.
template <class Stored>
struct Vectors {
  static constexpr int kRun = 16 / sizeof(Stored);
  using Bits = cute::array<uint4, 8 / kRun>;

  static CUTLASS_DEVICE Bits fetch(const PairPointers& pointers, int second, int group,
                                   bool is_wanted = true) {
    Bits bits;
    for_each_vector(pointers, second, group, [&](int i, uint4* at, bool is_inside) {
      bits[i] = load_vector(at, pointers.pairs.policy, is_inside && is_wanted);
    });
    return bits;
  }

  static CUTLASS_DEVICE Group widen(const Bits& bits) {
    Group values;
    auto* words = reinterpret_cast<const uint32_t*>(&bits);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; i += 2) {
      if constexpr (kRun == 4) {
        values[i] = __uint_as_float(words[i]), values[i + 1] = __uint_as_float(words[i + 1]);
      } else {
        float2 vec2 = widen_pair<Stored>(words[i / 2]);
        values[i] = vec2.x, values[i + 1] = vec2.y;
      }
    }
    return values;
  }

  /// One vector, from kRun values.
  static CUTLASS_DEVICE uint4 narrow(const float* values) {
    auto word = [&](int i) {
      if constexpr (kRun == 4) {
        return __float_as_uint(values[i]);
      } else {
        return round_pair<Stored>(values[2 * i], values[2 * i + 1]);
      }
    };
    return {word(0), word(1), word(2), word(3)};
  }

  static CUTLASS_DEVICE void store(const PairPointers& pointers, int second, int group,
                                   const Group& values, bool is_wanted) {
    for_each_vector(pointers, second, group, [&](int i, uint4* at, bool is_inside) {
      store_vector(at, narrow(&values[i * kRun]), pointers.pairs.policy, is_inside && is_wanted);
    });
  }

  /// Calls `body(i, address, is_inside)` for each of a group's vectors.
  template <class Body>
  static CUTLASS_DEVICE void for_each_vector(const PairPointers& pointers, int second, int group,
                                             Body body) {
    auto* first = reinterpret_cast<uint4*>(pointers.starts[second]) + quad_lane();
    asm("" : "+l"(first));  // otherwise each vector's offset would be kept in its own registers
    int remaining = pointers.pairs.width - quad_lane() * kRun;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8 / kRun; ++i) {
      int channel = 32 * group + 16 * i;
      body(i, first + 32 / kRun * group + 4 * i, channel < remaining);
    }
  }
};

/// Accesses of one element, at any stride.
template <class Stored>
struct Scalars {
  using Bits = cute::array<Stored, 8>;

  static CUTLASS_DEVICE Bits fetch(const PairPointers& pointers, int second, int group) {
    Bits bits{};
    for_each_element(pointers, second, group, [&](int i, Stored* at) { bits[i] = *at; });
    return bits;
  }

  static CUTLASS_DEVICE Group widen(const Bits& bits) {
    Group values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = float(bits[i]);
    return values;
  }

  static CUTLASS_DEVICE void store(const PairPointers& pointers, int second, int group,
                                   const Group& values, bool is_wanted) {
    if (!is_wanted) return;
    for_each_element(pointers, second, group, [&](int i, Stored* at) { *at = Stored(values[i]); });
  }

 private:
  template <class Body>
  static CUTLASS_DEVICE void for_each_element(const PairPointers& pointers, int second, int group,
                                              Body body) {
    const PairTensor& pairs = pointers.pairs;
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      int channel = 32 * group + quad_lane() * pairs.run + half * (pairs.run == 8 ? 4 : 16);
      char* at = pointers.starts[second] + channel * pairs.channel;
      __builtin_assume(__isGlobal(at));
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i, at += pairs.channel) {
        if (channel + i < pairs.width) body(4 * half + i, reinterpret_cast<Stored*>(at));
      }
    }
  }
};

/// Calls `body` with the kind of access that `pairs` allows. Unless kAny, that must be vectors of
/// Element or float.
template <class Element, bool kAny, class Body>
CUTLASS_DEVICE void with_access(const PairTensor& pairs, Body body) {
  if constexpr (kAny) {
    if (!pairs.vectors) {
      if (pairs.dtype == DType::f32) return body(Scalars<float>{});
      return pairs.dtype == DType::f16 ? body(Scalars<f16>{}) : body(Scalars<bf16>{});
    }
  }
  __builtin_expect(pairs.dtype == DType::f32, false) ? body(Vectors<float>{})
                                                     : body(Vectors<Element>{});
}

/// Where a fragment keeps value i of a group.
CUTLASS_DEVICE constexpr int fragment_index(int second, int group, int i) {
  return 16 * group + i / 2 * 4 + 2 * second + i % 2;
}

/// Loads kCount slabs, starting at `first`. `overlapped(access)` runs while the loads are in
/// flight.
template <int kCount, class Access, class Overlapped = NoOp>
CUTLASS_DEVICE Slabs<kCount> load_slabs(Access, const PairPointers& pointers,
                                        Overlapped overlapped = {}, int first = 0) {
  typename Access::Bits bits[4 * kCount];
  CUTLASS_PRAGMA_UNROLL
  for (int j = 0; j < 4 * kCount; ++j) {
    bits[j] = Access::fetch(pointers, j / 2 % 2, 2 * (first + j / 4) + j % 2);
  }
  overlapped(Access{});
  Slabs<kCount> slabs;
  CUTLASS_PRAGMA_UNROLL
  for (int j = 0; j < 4 * kCount; ++j) {
    Group values = Access::widen(bits[j]);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) slabs[j / 4][fragment_index(j / 2 % 2, j % 2, i)] = values[i];
  }
  return slabs;
}

/// Loads the 64 channels of a step or slab.
template <class Access>
CUTLASS_DEVICE Fragment load_fragment(Access access, const PairPointers& pointers, int step) {
  return load_slabs<1>(access, pointers, NoOp{}, step)[0];
}

/// Loads a tile of fp32 planes, in runs of 4 channels. The planes' pitch is a multiple of
/// kWarpPairs.
template <int kCount>
CUTLASS_DEVICE Slabs<kCount> load_planes(const PairTensor& planes, const Grid& grid,
                                         const PairCoord& coord) {
  constexpr int kRun = 4;
  const char* at = planes.data + coord.offset<uint32_t>(grid, planes, 0) +
                   pair_in_warp(0) * sizeof(float) + quad_lane() * kRun * planes.channel;
  int remaining = planes.width - quad_lane() * kRun;
  Slabs<kCount> slabs;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kCount * kVec2s; ++i) {
    asm("" : "+l"(at));  // otherwise each channel's offset would be kept in its own registers
    __builtin_assume(__isGlobal(at));
    for (int second : {0, 1}) {
      bool is_inside = i / kRun * 4 * kRun + i % kRun < remaining;
      slabs[i / kVec2s][fragment_index(second, i / 8 % 2, i % 8)] =
          is_inside ? __ldcs(reinterpret_cast<const float*>(at) + 8 * second) : 0;
    }
    at += (i % kRun == kRun - 1 ? 3 * kRun + 1 : 1) * planes.channel;
  }
  return slabs;
}

/// Loads four of a thread's vec2s, starting at `first`, from a tile of planes in shared memory.
CUTLASS_DEVICE void load_transposed(const char* tile, int first, uint32_t* packed) {
  auto* line = reinterpret_cast<const cute::uint128_t*>(tile + transposing_offset() + first * 512);
  cute::SM75_U16x8_LDSM_T::copy(*line, packed[0], packed[1], packed[2], packed[3]);
}

/// Loads all of them, from bf16.
template <int kCount>
CUTLASS_DEVICE Slabs<kCount> load_transposed(const char* tile) {
  Slabs<kCount> slabs;
  CUTLASS_PRAGMA_UNROLL
  for (int first = 0; first < kCount * kVec2s; first += 4) {
    uint32_t packed[4];
    load_transposed(tile, first, packed);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      float2 vec2 = widen_pair<bf16>(packed[i]);
      float* to = &slabs[first / kVec2s][2 * (first % kVec2s + i)];
      to[0] = vec2.x, to[1] = vec2.y;
    }
  }
  return slabs;
}

template <class Access>
CUTLASS_DEVICE void store_fragment(Access, const PairPointers& pointers, int step,
                                   const Fragment& fragment, const bool (&is_inside)[2]) {
  CUTLASS_PRAGMA_UNROLL
  for (int j = 0; j < 4; ++j) {
    Group values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = fragment[fragment_index(j / 2, j % 2, i)];
    Access::store(pointers, j / 2, 2 * step + j % 2, values, is_inside[j / 2]);
  }
}

/// The residual may be absent. Its run must be that of the output.
template <class Element, bool kAny>
CUTLASS_DEVICE void add_residual(const PairTensor& residual, const Grid& grid,
                                 const PairCoord& coord, int step, Fragment& values) {
  if (__builtin_expect(!residual.data, true)) return;
  with_access<Element, kAny>(residual, [&](auto access) {
    Fragment own = load_fragment(access, PairPointers(residual, grid, coord), step);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) values[i] += own[i];
  });
}

/// Multiplies the steps from `first` on by a dropout mask, which may be absent.
template <class Element, size_t kCount>
CUTLASS_DEVICE void apply_dropout(const PairTensor& dropout, const Grid& grid,
                                  const PairCoord& coord, int first, Slabs<kCount>& values) {
  if (__builtin_expect(!dropout.data, true)) return;
  with_access<Element, false>(dropout, [&](auto access) {
    PairPointers pointers(dropout, grid, coord);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      Group factors = access.widen(access.fetch(pointers, i % 2, 2 * first + i / 2));
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) values[i / 4][fragment_index(i % 2, i / 2 % 2, j)] *= factors[j];
    }
  });
}

/// Stores a step, but for the pairs that are padding.
template <class Element, bool kAny>
CUTLASS_DEVICE void store_step(const PairTensor& out, const Grid& grid, const PairCoord& coord,
                               int step, const Fragment& values) {
  bool is_inside[] = {coord.is_inside(grid, pair_in_warp(0)),
                      coord.is_inside(grid, pair_in_warp(1))};
  PairPointers pointers(out, grid, coord);
  with_access<Element, kAny>(
      out, [&](auto access) { store_fragment(access, pointers, step, values, is_inside); });
}

/// Prefetches a tile of fp32 planes into L2. The whole warpgroup calls it.
CUTLASS_DEVICE void prefetch_planes(const PairTensor& planes, const PairCoord& coord) {
  int thread = thread_index() % kWarpgroupThreads, pair = coord.pair & -kTilePairs;
  const char* first =
      planes.data + coord.item * planes.item + (pair + thread % 2 * 32) * planes.column;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = thread / 2; i < planes.width; i += kWarpgroupThreads / 2) {
    prefetch_line(first + i * planes.channel);
  }
}

/// Prefetches a warp's pairs into L2.
CUTLASS_DEVICE void prefetch_pairs(const PairTensor& pairs, const Grid& grid,
                                   const PairCoord& coord) {
  constexpr int kLine = 128;
  const char* at = pairs.data + coord.offset<uint32_t>(grid, pairs, thread_index() % 32 / 2);
  int bytes = pairs.vectors ? pairs.width * pairs.element_bytes : 0;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int i = 0; i < bytes; i += 2 * kLine) {
    if (int byte = i + thread_index() % 2 * kLine; byte < bytes) prefetch_line(at + byte);
  }
}

}  // namespace cudakern::pairwise
