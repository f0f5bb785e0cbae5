// Attention's two kinds of product on mma.sync, for a warp's 16 queries and a step of 32 lines in
// shared memory. A line is one key or one value.
//
// Exact fp32 takes each operand as two TF32 terms. The small products have accumulators of their
// own, and a step's sums are added to the totals on the CUDA cores, since tensor cores truncate.
#pragma once

#include "attention/softmax.cuh"
#include "sm80/tiling.cuh"

namespace cudakern::attention {

/// One MMA's A operand, or the B operands of two.
template <class Element, int kTerms>
struct Operand {
  /// The second term is scaled by this, so that it does not underflow.
  static constexpr float kLowScale = 0x1p12f;
  static constexpr uint32_t kHalfPlace = 0x1000, kKeptBits = 0xffffe000;

  sm80::Block terms[kTerms];

  /// terms[0] has the values.
  CUTLASS_DEVICE void split() {
    if constexpr (kTerms == 2) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        float whole = __uint_as_float(terms[0][i]);
        terms[0][i] = (terms[0][i] + kHalfPlace) & kKeptBits;
        terms[1][i] = __float_as_uint((whole - __uint_as_float(terms[0][i])) * kLowScale);
      }
    }
  }

  /// Two terms miss the last bit of some values. Adds the product with that bit to `small`.
  CUTLASS_DEVICE void multiply_last_bits(const Operand& b, float* small) const {
    sm80::Block last;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      last[i] = __float_as_uint(__uint_as_float(b.terms[1][i]) -
                                __uint_as_float(b.terms[1][i] & kKeptBits));
    }
    sm80::multiply_add<Element>(terms[0], last, small);
  }

  /// Adds to 8 of `sums`, and of the `small` ones.
  CUTLASS_DEVICE void multiply(const Operand& b, float* sums, float* small) const {
    sm80::multiply_add<Element>(terms[0], b.terms[0], sums);
    if constexpr (kTerms == 2) {
      sm80::multiply_add<Element>(terms[0], b.terms[1], small);
      sm80::multiply_add<Element>(terms[1], b.terms[0], small);
    }
  }
};

template <class Element, int kTerms, int kWidth>
struct MmaProducts {
  using Operand = attention::Operand<Element, kTerms>;
  static constexpr bool kIsWide = std::is_same_v<Element, f32>, kIsTf32 = kIsWide && kTerms == 1;
  static constexpr int kBytes = sm80::kVectorBytes, kVectors = kWidth * sizeof(Element) / kBytes;
  static constexpr int kPitch = (kVectors + 1) * kBytes;  // the padding avoids bank conflicts
  /// The sums come in groups of 32 channels.
  static constexpr int kGroups = kWidth / 32, kDepthSteps = kVectors / 2;
  static_assert(kWidth % 32 == 0, "a group has 32 channels");

  using Held = Operand[kDepthSteps];  // the A operand for all channels
  using Sums = Logits[kGroups];

  static CUTLASS_DEVICE uint32_t rounded(uint32_t bits) {
    if constexpr (kIsTf32)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
  }

  static CUTLASS_DEVICE void round_vector(char* vector) {
    uint4& bits = *reinterpret_cast<uint4*>(vector);
    bits = {rounded(bits.x), rounded(bits.y), rounded(bits.z), rounded(bits.w)};
  }

  /// The products of `held` with each of a step's lines, or with their first channels.
  template <int kCount, int kSteps>
  static CUTLASS_DEVICE void multiply_lines(const Operand (&held)[kCount][kSteps], uint32_t lines,
                                            Logits (&logits)[kCount]) {
    uint32_t first = lines + (lane() / 16 * 8 + lane() % 8) * kPitch + lane() / 8 % 2 * kBytes;
    Logits small[kCount] = {};
    CUTLASS_PRAGMA_UNROLL
    for (Logits& each : logits) each = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      Operand keys;
      sm80::load_block<false>(first + i % 2 * 16 * kPitch + i / 2 * sm80::kStepBytes,
                              keys.terms[0]);
      keys.split();
      CUTLASS_PRAGMA_UNROLL
      for (int tile = 0; tile < kCount; ++tile) {
        held[tile][i / 2].multiply(keys, &logits[tile][i % 2 * 8], &small[tile][i % 2 * 8]);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int tile = 0; tile < kCount; ++tile) add_small(logits[tile], small[tile]);
  }

  /// Adds the weighted lines to the totals.
  template <int kCount>
  static CUTLASS_DEVICE void add_weighted(const Logits (&weights)[kCount], uint32_t lines,
                                          Sums (&totals)[kCount]) {
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group) add_weighted(weights, lines, group, totals);
  }

  template <int kCount>
  static CUTLASS_DEVICE void add_weighted(const Logits (&weights)[kCount], uint32_t lines,
                                          int group, Sums (&totals)[kCount]) {
    uint32_t first = lines + group * 32 * sizeof(Element);
    Logits fresh[kCount] = {}, small[kCount] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kStepKeys * sizeof(Element) / sm80::kStepBytes; ++step) {
      Operand values[2];
      load_values(first, step, values);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        Logits& sums = kTerms == 2 ? fresh[i / 2] : totals[i / 2][group];
        Operand own = weights_of(weights[i / 2], step);
        own.multiply(values[i % 2], &sums[i % 2 * 8], &small[i / 2][i % 2 * 8]);
        // So a query with one key gives its value exactly.
        if constexpr (kTerms == 2) own.multiply_last_bits(values[i % 2], &small[i / 2][i % 2 * 8]);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int tile = 0; tile < (kTerms == 2 ? kCount : 0); ++tile) {
      add_small(fresh[tile], small[tile]);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i) totals[tile][group][i] += fresh[tile][i];
    }
  }

  /// Adds each query's weights, rounded as add_weighted() rounds them, to two of four totals.
  static CUTLASS_DEVICE void add_up(const Logits& weights, float* c) {
    uint32_t ones = kIsWide ? __float_as_uint(1) : round_pair<Element>(1, 1);
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kStepKeys * sizeof(Element) / sm80::kStepBytes; ++step) {
      Operand own = weights_of(weights, step);
      const sm80::Block& a = own.terms[0];
      sm80::Atom<Element>::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], ones, ones, c[0],
                               c[1], c[2], c[3]);
    }
  }

  /// Within a group, the first of a thread's `pair`th two neighbouring channels.
  static CUTLASS_DEVICE int channel_of(int pair) {
    return kIsWide ? lane() % 4 * 8 + 2 * pair : 8 * pair + lane() % 4 * 2;
  }

  /// Those two channels' sums, for a thread's first or `second` query.
  static CUTLASS_DEVICE float2 pair_of(const Logits& group, int second, int pair) {
    const float* own = &group[2 * second + (kIsWide ? pair % 2 * 8 + pair / 2 : 4 * pair)];
    return {own[0], own[kIsWide ? 4 : 1]};
  }

 private:
  static CUTLASS_DEVICE int lane() { return threadIdx.x % 32; }

  static CUTLASS_DEVICE void add_small(Logits& sums, const Logits& small) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < (kTerms == 2 ? 16 : 0); ++i) sums[i] += small[i] * (1 / Operand::kLowScale);
  }

  /// The weights of one MMA's keys. In 32 bits, a lane's two keys take the two places of K that are
  /// its own, and load_values() has the same order.
  static CUTLASS_DEVICE Operand weights_of(const Logits& all, int step) {
    Operand weights;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kIsWide) {  // rounding may lose a NaN, which the total keeps
        weights.terms[0][i] =
            __float_as_uint(all[4 * step + i % 2 * 2 + i / 2]) + kIsTf32 * Operand::kHalfPlace;
      } else {
        weights.terms[0][i] = round_pair<Element>(all[8 * step + 2 * i], all[8 * step + 2 * i + 1]);
      }
    }
    weights.split();
    return weights;
  }

  /// One MMA's keys of a group of channels. ldmatrix cannot transpose 32 bits, so there a lane
  /// reads four neighbouring channels, one for each MMA: see channel_of().
  static CUTLASS_DEVICE void load_values(uint32_t first, int step, Operand (&values)[2]) {
    if constexpr (kIsWide) {
      CUTLASS_PRAGMA_UNROLL
      for (int key = 0; key < 2; ++key) {
        cute::array<uint32_t, 4> words;
        load_vector(words, 0,
                    first + (8 * step + lane() % 4 * 2 + key) * kPitch + lane() / 4 * kBytes);
        for (int i : {0, 1, 2, 3}) values[i / 2].terms[0][i % 2 * 2 + key] = words[i];
      }
    } else {
      uint32_t own = first + (16 * step + lane() % 16) * kPitch + lane() / 16 * kBytes;
      for (int i : {0, 1}) sm80::load_block<true>(own + i * sm80::kStepBytes, values[i].terms[0]);
    }
    for (Operand& each : values) each.split();
  }
};

}  // namespace cudakern::attention
