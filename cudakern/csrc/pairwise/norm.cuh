// LayerNorm on a tile's fragments, in fp32.
#pragma once

#include "pairwise/fragment_io.cuh"
#include "pairwise/scale.cuh"

namespace cudakern::pairwise {

/// The affine map that gives a pair's channels zero mean and unit variance.
struct Normaliser {
  PerPair scales, shifts;
  bool has_tiny_variance = false;  // eps leaves a pair far below unit variance

  CUTLASS_DEVICE float operator()(int second, float value) const {
    return value * scales[second] + shifts[second];
  }

  CUTLASS_DEVICE void operator()(Fragment& values) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) values[i] = (*this)(i / 2 % 2, values[i]);
  }
};

class PairMoments {
 public:
  /// Channels past the width must be zero.
  CUTLASS_DEVICE void add(const Fragment& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) {
      sums_[i % 4] += values[i], squares_[i % 4] += values[i] * values[i];
    }
  }

  /// Adds up each quad's sums. The methods below are valid only after this.
  CUTLASS_DEVICE void finish(int width) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      auto mean_of = [&](float (&of)[4]) {
        return sum_over_lanes<4>(of[2 * i] + of[2 * i + 1]) * reciprocal(width);
      };
      means_[i] = mean_of(sums_), variances_[i] = mean_of(squares_) - means_[i] * means_[i];
    }
  }

  CUTLASS_DEVICE PerPair means() const { return means_; }

  /// The means that are large enough to cancel more than one bit of the variance; zero for others.
  CUTLASS_DEVICE PerPair large_means() const {
    auto of = [&](int i) { return means_[i] * means_[i] <= variances_[i] ? 0 : means_[i]; };
    return {of(0), of(1)};
  }

  CUTLASS_DEVICE Normaliser normaliser(float eps) const {
    Normaliser found;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      found.scales[i] = reciprocal_root(fmaxf(variances_[i], 0) + eps);
      found.shifts[i] = -means_[i] * found.scales[i];
      found.has_tiny_variance |= variances_[i] < 0x1p-16f * eps;
    }
    return found;
  }

 private:
  float sums_[4] = {}, squares_[4] = {};
  PerPair means_, variances_;
};

/// Subtracts `centres` from a slab of `pairs`, and leaves zeros past their width.
CUTLASS_DEVICE void centre(Fragment& values, int slab, const PairTensor& pairs, PerPair centres) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2 * kVec2s; ++i) values[i] -= centres[i / 2 % 2];
  int remaining = pairs.width - slab * kSlabChannels;
  if (remaining >= kSlabChannels) return;
  int run = pairs.run;
  asm volatile("mov.b32 %0, %0;"
               : "+r"(run));  // otherwise every channel would be kept in a register
  remaining -= quad_lane() * run;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2 * kVec2s; ++i) {
    if (channel_at(i / 4 * 8 + i % 2, run) >= remaining) values[i] = 0;
  }
}

/// Normalises in place, and returns the map from the original values. If the usual path and the
/// path for large means share their final code, the usual path first moves most values between
/// registers. So with `kHasSpareRegisters` each has its own copy of that code.
template <bool kHasSpareRegisters = false, size_t kCount>
CUTLASS_DEVICE Normaliser normalise(Slabs<kCount>& slabs, const PairTensor& pairs, float eps) {
  auto measure = [&] {
    PairMoments moments;
    CUTLASS_PRAGMA_UNROLL
    for (const Fragment& values : slabs) moments.add(values);
    moments.finish(pairs.width);
    return moments;
  };
  auto apply = [&](const PairMoments& moments) {
    Normaliser found = moments.normaliser(eps);
    CUTLASS_PRAGMA_UNROLL
    for (Fragment& values : slabs) found(values);
    return found;
  };
  PairMoments moments = measure();
  PerPair centres = moments.large_means();
  if (__builtin_expect(__any_sync(~0u, centres[0] != 0 || centres[1] != 0), false)) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) centre(slabs[i], i, pairs, centres);
    moments = measure();
  } else if (kHasSpareRegisters) {
    Normaliser found = apply(moments);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s * kCount; ++i) {
      asm volatile("" : "+f"(slabs[i / (2 * kVec2s)][i % (2 * kVec2s)]));
    }
    return found;
  }
  Normaliser found = apply(moments);
  for (int i : {0, 1}) found.shifts[i] -= centres[i] * found.scales[i];
  return found;
}

/// A panel's table, or a part of it: two floats for each position.
class NormTable {
 public:
  CUTLASS_DEVICE explicit NormTable(const void* first)
      : first_(static_cast<const float4*>(first)) {}

  /// The gains of a thread's channels in a group.
  CUTLASS_DEVICE Group gains(int group) const {
    Group found;
    const float4* own = first_ + group * 16 + quad_lane();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; i += 2) found[i] = own[2 * i].x, found[i + 1] = own[2 * i].z;
    return found;
  }

  /// The part of the table after the entries of `slabs` slabs.
  CUTLASS_DEVICE NormTable after(int slabs) const {
    return NormTable(first_ + slabs * kSlabChannels / 2);
  }

  /// For a table of gains and shifts. Past the width both are zero.
  template <bool kSplitsLoads = false>
  CUTLASS_DEVICE void apply(int slab, Fragment& values) const {
    combine<kSplitsLoads>(
        slab, values, [](float value, float gain, float shift) { return value * gain + shift; });
  }

  /// For a table of two factors.
  CUTLASS_DEVICE void multiply(int slab, Fragment& values) const {
    combine<false>(slab, values,
                   [](float value, float one, float other) { return value * one * other; });
  }

 private:
  /// With the widest rows, ptxas finds no four consecutive free registers for one load, so
  /// kSplitsLoads makes two.
  template <bool kSplitsLoads, class Combine>
  CUTLASS_DEVICE void combine(int slab, Fragment& values, Combine with) const {
    const float4* own = first_ + slab * (kSlabChannels / 2) + quad_lane();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; i += 4) {
      float4 entries = own[i];
      if constexpr (kSplitsLoads) {
        auto* halves = reinterpret_cast<const volatile uint64_t*>(own + i);
        uint64_t one = halves[0], other = halves[1];
        entries = {__uint_as_float(one), __uint_as_float(one >> 32), __uint_as_float(other),
                   __uint_as_float(other >> 32)};
      }
      for (int j : {i, i + 2}) {
        values[j] = with(values[j], entries.x, entries.y);
        values[j + 1] = with(values[j + 1], entries.z, entries.w);
      }
    }
  }

  const float4* first_;
};

/// Scales each pair's channels to fit fp16. Gives the factors that undo that.
template <size_t kCount>
CUTLASS_DEVICE PerPair fit_to_fp16(Slabs<kCount>& slabs) {
  float peaks[4] = {};
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2 * kVec2s * kCount; ++i) {
    peaks[i % 4] = fmaxf(peaks[i % 4], fabsf(slabs[i / (2 * kVec2s)][i % (2 * kVec2s)]));
  }
  Scale scales[] = {Scale(max_over_lanes<4>(fmaxf(peaks[0], peaks[1]))),
                    Scale(max_over_lanes<4>(fmaxf(peaks[2], peaks[3])))};
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 2 * kVec2s * kCount; ++i) {
    slabs[i / (2 * kVec2s)][i % (2 * kVec2s)] *= scales[i / 2 % 2].factor;
  }
  return {scales[0].inverse, scales[1].inverse};
}

}  // namespace cudakern::pairwise
