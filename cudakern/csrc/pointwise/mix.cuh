// out[i] = scale * (lam[i] * x[i] + (1 - lam[i]) * x[permutation[i]]) + offset, and its transpose.
//
// Neighbouring blocks take the same slice of different samples. So a slice's second read finds it
// in the L2, and the memory sees one read and one write. Short samples share a block.
//
// A sample with a bad index reads nothing through it, and comes out as NaN.
#pragma once

#include "pointwise/column.cuh"

namespace cudakern::pointwise {

/// A thread's share of one sample.
template <class Out>
struct Slice {
  static constexpr int kCount = kVectorBytes / Out::kSize;
  using Real = typename Out::Real;
  using Sums = Values<Real, kCount>;

  template <class In>
  struct Row {
    Packet<In::kSize, kCount> packets[kMixTurns];
  };

  const MixParams& p;
  unsigned sample;
  char* out;
  Chunk<kCount> chunks[kMixTurns];

  __device__ __forceinline__ explicit Slice(const MixParams& params) : p(params) {
    int place = blockIdx.x / p.groups, lanes = 1 << p.lane_bits;
    sample =
        (blockIdx.x - place * p.groups) * (kThreads >> p.lane_bits) + (threadIdx.x >> p.lane_bits);
    // Ragged ends go element by element. The last two slices start first, so that others hide them.
    int slice = place < 2 ? p.slices - 1 - place : place - 2;
    out = p.out.address + sample * p.out_pitch;
#pragma unroll
    for (int turn = 0; turn < kMixTurns; ++turn) {
      chunks[turn] = Chunk<kCount>::template of<Out::kSize>(
          p.out, out, p.count, slice * kMixTurns + turn, threadIdx.x & (lanes - 1), lanes, p.unit);
    }
    wait_for_previous_kernel();
    admit_next_kernel();
  }

  __device__ __forceinline__ bool exists() const { return sample < unsigned(p.samples); }

  __device__ __forceinline__ int partner() const {
    return partner_of(p.permutation, sample, p.samples);
  }

  /// What sample `of` takes of itself, and of its partner.
  __device__ __forceinline__ Values<Real, 2> weights(int of) const {
    if (!p.lam.address) return {{value_of<Real>(p.numbers[0]), value_of<Real>(p.numbers[1])}};
    Real lam = value_at<Real>(p.lam, of);
    return {{lam, 1 - lam}};
  }

  __device__ __forceinline__ const char* start(int of) const {
    return p.x.address + of * p.rows.pitch;
  }

  template <class In>
  __device__ __forceinline__ Row<In> fetch(int of) const {
    Row<In> row;
#pragma unroll
    for (int turn = 1; turn < kMixTurns; ++turn) prefetch(p.x, start(of), chunks[turn]);
#pragma unroll
    for (int turn = 0; turn < kMixTurns; ++turn) {
      row.packets[turn] = read<In::kSize>(p.x, start(of), chunks[turn]);
    }
    return row;
  }

  /// Whether x is shifted, yet the thread's own chunks are aligned vectors far from either end.
  template <class In>
  __device__ __forceinline__ bool is_inside() const {
    size_t own = reinterpret_cast<size_t>(start(sample)) + size_t(chunks[0].first) * In::kSize;
    return p.x.access == Access::shifted && p.out.access != Access::elements &&
           !p.out.carry_count && chunks[0].first >= 0 && chunks[kMixTurns - 1].holds(2 * kCount) &&
           own % (In::kSize * kCount) == 0;
  }

  /// Mixes such chunks with no branch between the loads, so that all are in flight at once.
  template <class In>
  __device__ __forceinline__ void mix_inside() const {
    using P = Packet<In::kSize, kCount>;
    P own[kMixTurns], low[kMixTurns], high[kMixTurns];
#pragma unroll
    for (int turn = 0; turn < kMixTurns; ++turn) {
      own[turn] = P::load(start(sample) + size_t(chunks[turn].first) * In::kSize);
    }
    int other = partner();
    const char* from = start(max(other, 0));
    unsigned skip = (reinterpret_cast<size_t>(from) + chunks[0].first * In::kSize) % P::kBytes;
#pragma unroll
    for (int turn = 0; turn < kMixTurns; ++turn) {
      const char* aligned = from - skip + size_t(chunks[turn].first) * In::kSize;
      low[turn] = P::load(aligned), high[turn] = P::load(aligned + P::kBytes);
    }
    auto shares = weights(sample);
    finish<true>(other >= 0, [&](Sums& sums, int turn) {
      add<In>(sums, shares.at[0], own[turn]);
      add<In>(sums, shares.at[1], splice(low[turn], high[turn], skip));
    });
  }

  template <class In>
  static __device__ __forceinline__ void add(Sums& sums, Real weight,
                                             const Packet<In::kSize, kCount>& packet) {
    Sums values = unpack<Real, In>(packet);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.at[i] += weight * values.at[i];
  }

  /// Adds a row that is 1 at `column`, and otherwise 0.
  __device__ __forceinline__ void add_one_hot(Sums& sums, int turn, Real weight,
                                              int64_t column) const {
    int64_t place = column - p.first - chunks[turn].first;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums.at[i] += weight * Real(place == i * chunks[turn].gap ? 1 : 0);
  }

  /// `sum(sums, turn)` adds up one chunk. Each is stored before the next, which saves registers.
  template <bool kIsInside = false, class Sum>
  __device__ __forceinline__ void finish(bool is_valid, Sum sum) const {
    Real scale = value_of<Real>(p.numbers[2]);
    Real offset = is_valid ? value_of<Real>(p.numbers[3]) : Real(NAN);
#pragma unroll
    for (int turn = 0; turn < kMixTurns; ++turn) {
      Sums sums{};
      sum(sums, turn);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums.at[i] = sums.at[i] * scale + offset;
      if constexpr (kIsInside) {
        Out::round(sums).store(out + size_t(chunks[turn].first) * Out::kSize);
      } else {
        write(p.out, out, chunks[turn], Out::round(sums));
      }
    }
  }
};

template <class Out, class In>
__global__ void __launch_bounds__(kThreads, kMixBlocks)
    mix_kernel(const __grid_constant__ MixParams p) {
  Slice<Out> slice(p);
  if (!slice.exists()) return;
  if constexpr (In::kSize * Slice<Out>::kCount >= 4) {
    if (slice.template is_inside<In>()) return slice.template mix_inside<In>();
  }
  auto own = slice.template fetch<In>(slice.sample);
  int partner = slice.partner();
  auto other = slice.template fetch<In>(max(partner, 0));
  auto weights = slice.weights(slice.sample);
  slice.finish(partner >= 0, [&](auto& sums, int turn) {
    slice.template add<In>(sums, weights.at[0], own.packets[turn]);
    slice.template add<In>(sums, weights.at[1], other.packets[turn]);
  });
}

/// The rows of x are one-hot, and given by their classes.
template <class Out>
__global__ void __launch_bounds__(kThreads) classes_kernel(const __grid_constant__ MixParams p) {
  Slice<Out> slice(p);
  if (!slice.exists()) return;
  int partner = slice.partner();
  int64_t own = value_at<int64_t>(p.rows, slice.sample);
  int64_t other = value_at<int64_t>(p.rows, max(partner, 0));
  auto weights = slice.weights(slice.sample);
  bool is_valid = partner >= 0 && own >= 0 && own < p.classes && other >= 0 && other < p.classes;
  slice.finish(is_valid, [&](auto& sums, int turn) {
    if (!is_valid) return;
    slice.add_one_hot(sums, turn, weights.at[0], own);
    slice.add_one_hot(sums, turn, weights.at[1], other);
  });
}

/// x is the output's gradient. A sample gathers from all that took it as their partner.
template <class Out>
__global__ void __launch_bounds__(kThreads, kMixBlocks)
    gradient_kernel(const __grid_constant__ MixParams p) {
  Slice<Out> slice(p);
  if (!slice.exists()) return;
  auto own = slice.template fetch<Out>(slice.sample);
  // A true permutation has one taker, whose load overlaps the sample's own.
  int taker = p.takers.first[slice.sample];
  auto other = slice.template fetch<Out>(max(taker, 0));
  int second = taker < 0 ? -1 : p.takers.next[taker];
  auto own_weight = slice.weights(slice.sample).at[0], weight = slice.weights(max(taker, 0)).at[1];
  slice.finish(slice.partner() >= 0, [&](auto& sums, int turn) {
    slice.template add<Out>(sums, own_weight, own.packets[turn]);
    if (taker >= 0) slice.template add<Out>(sums, weight, other.packets[turn]);
    for (int next = second; next >= 0; next = p.takers.next[next]) {
      auto chunk = slice.chunks[turn];
      asm volatile("" : "+r"(chunk.first));  // or each element's offset would be held for the loop
      slice.template add<Out>(sums, slice.weights(next).at[1],
                              read<Out::kSize>(p.x, slice.start(next), chunk));
    }
  });
}

template <void (*kFunction)(MixParams)>
MixInstance mix_instance(Operation operation, std::optional<DType> input) {
  static const Entry entry(kFunction);
  return {operation, input, &entry};
}

}  // namespace cudakern::pointwise
