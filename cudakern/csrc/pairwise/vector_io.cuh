// The loads, stores and work division of the kernels that run between a band's GEMMs (bands.hpp).
//
// A warp takes a warp tile of 16 pairs, 32 channels at a time. A thread's tile within that is 8
// channels of 2 consecutive pairs, so a warp touches whole sectors both in rows and in planes.
#pragma once

#include "core/aligned_vector.cuh"
#include "core/overlap.cuh"
#include "core/prefetch.cuh"
#include "pairwise/access.cuh"
#include "pairwise/bands.hpp"

namespace cudakern::pairwise {

template <class Body>
__device__ __forceinline__ void for_each_in_thread_tile(Body body) {
#pragma unroll
  for (int i = 0; i < 2 * kThreadChannels; ++i) body(i / kThreadChannels, i % kThreadChannels);
}

__device__ __forceinline__ int warp_of_grid() { return blockIdx.x * kBandWarps + threadIdx.x / 32; }

/// This thread's first channel in a group.
__device__ __forceinline__ int thread_channel(int group) {
  return group * kGroupChannels + threadIdx.x % 4 * kThreadChannels;
}

template <class Work>
struct ThreadTile {
  Real<Work> values[2][kThreadChannels] = {};

  __device__ Real<Work>* operator[](int second) { return values[second]; }
};

/// A thread tile's gains, or with `row` 1 its shifts. Past the width the values are arbitrary.
template <class Real>
__device__ AlignedVector<Real, kThreadChannels> read_affine(const NormResult& normed, int row,
                                                            int channel) {
  int pitch = normed.rows.padded();
  return AlignedVector<Real, kThreadChannels>::load(
      reinterpret_cast<const Real*>(normed.affine.data) + row * pitch +
      min(channel, pitch - kThreadChannels));
}

/// Reads and writes a thread's two pairs. Padding, of pairs or of channels, is written as zeros
/// where a tensor has it, and reads as zeros unless a GEMM wrote it.
template <class Work>
class Cursor {
  using Real = cudakern::Real<Work>;
  static constexpr int kWarpTiles = kTilePairs / kWarpPairs;

 public:
  /// A thread tile of a band's matrix, whose loads may still be in flight.
  template <class Stored = Work>
  struct Bits {
    AlignedVector<Stored, kThreadChannels> pairs[2] = {};
  };

  __device__ Cursor(const Band& band, int warp_tile)
      : grid_(band.grid),
        pairs_(band.pairs()),
        tile_(band.index * band.tiles + warp_tile / kWarpTiles),
        coord_(grid_, min(tile_, grid_.tiles - 1), warp_tile % kWarpTiles),
        in_band_(warp_tile * kWarpPairs + pair_in_warp(0)) {}

  __device__ bool is_inside(int second) const {
    return tile_ < grid_.tiles && coord_.is_inside(grid_, pair_in_warp(second));
  }

  __device__ int in_band(int second) const { return in_band_ + second; }

  __device__ int64_t offset(const PairTensor& tensor, int second) const {
    return coord_.offset(grid_, tensor, pair_in_warp(second));
  }

  __device__ Real& term(const NormResult& of, NormResult::Term which, int second) const {
    return reinterpret_cast<Real*>(of.terms.data)[which * pairs_ + in_band(second)];
  }

  /// Prefetches into L2. read() converts what it loads, so its latencies would otherwise add up.
  __device__ void prefetch(const ChannelView& tensor, int channel) const {
    if (!tensor.data || channel >= tensor.width) return;
    for (int i : {0, 1}) prefetch_line(tensor.data + offset(tensor, i) + channel * tensor.channel);
  }

  template <class Stored = Work>
  __device__ Bits<Stored> fetch(const ChannelView& matrix, int channel) const {
    Bits<Stored> bits;
    if (!matrix.data || channel >= matrix.width) return bits;
    for (int i : {0, 1}) bits.pairs[i] = bits.pairs[i].load(in_matrix<Stored>(matrix, i, channel));
    return bits;
  }

  __device__ ThreadTile<Work> read(const ChannelView& from, int channel) const {
    ThreadTile<Work> elements;
    if (from.kind == ChannelView::Kind::band) {
      auto bits = fetch(from, channel);
      for_each_in_thread_tile(
          [&](int second, int i) { elements[second][i] = bits.pairs[second][i]; });
    } else if (from.kind == ChannelView::Kind::planes) {
      AlignedVector<Work, 2> per_plane[kThreadChannels] = {};
      for_each_plane(from, channel, [&](int i, Work* at) { per_plane[i] = per_plane[i].load(at); });
      for_each_in_thread_tile([&](int second, int i) {
        elements[second][i] = is_inside(second) ? per_plane[i][second] : 0;
      });
    } else {
      for_each_run(from, channel, [&](int second, int first, auto* at) {
        auto run = *at;
#pragma unroll
        for (int i = 0; i < count_of(run); ++i) elements[second][first + i] = run[i];
      });
    }
    return elements;
  }

  __device__ void write(const ChannelView& to, int channel, ThreadTile<Work> elements) const {
    for_each_in_thread_tile([&](int second, int i) {
      if (!is_inside(second) || channel + i >= to.width) elements[second][i] = 0;
    });
    if (to.kind == ChannelView::Kind::band) {
      if (channel >= to.width) return;
      for (int i : {0, 1}) {
        AlignedVector<Work, kThreadChannels>::round(elements.values[i])
            .store(in_matrix(to, i, channel));
      }
    } else if (to.kind == ChannelView::Kind::planes) {
      for_each_plane(to, channel, [&](int i, Work* at) {
        AlignedVector<Work, 2>::round({elements[0][i], elements[1][i]}).store(at);
      });
    } else {
      for_each_run(to, channel, [&](int second, int first, auto* at) {
        Real run[count_of(std::remove_reference_t<decltype(*at)>{})];
#pragma unroll
        for (int i = 0; i < sizeof(run) / sizeof(Real); ++i) run[i] = elements[second][first + i];
        *at = at->round(run);
      });
    }
  }

 private:
  static __device__ int pair_in_warp(int second) { return threadIdx.x % 32 / 4 * 2 + second; }

  template <class Stored, int kCount>
  static __device__ constexpr int count_of(const AlignedVector<Stored, kCount>&) {
    return kCount;
  }

  template <class Stored = Work>
  __device__ Stored* in_matrix(const ChannelView& matrix, int second, int channel) const {
    return reinterpret_cast<Stored*>(matrix.data + in_band(second) * matrix.column) + channel;
  }

  template <class Body>
  __device__ void for_each_plane(const ChannelView& planes, int channel, Body body) const {
    char* at = planes.data + coord_.item * planes.item + channel * planes.channel;
    int remaining = tile_ < grid_.tiles ? planes.width - channel : 0;
#pragma unroll
    for (int i = 0; i < kThreadChannels; ++i, at += planes.channel) {
      if (i < remaining) body(i, reinterpret_cast<Work*>(at) + coord_.pair + pair_in_warp(0));
    }
  }

  /// Calls `body(second, first value, bundle)` for the part of the thread tile inside `tensor`.
  template <class Body>
  __device__ void for_each_run(const PairTensor& tensor, int channel, Body body) const {
    auto by = [&](auto bundle) {
      constexpr int kCount = count_of(decltype(bundle){});
#pragma unroll
      for (int second : {0, 1}) {
        char* at = tensor.data + offset(tensor, second) + channel * tensor.channel;
        int remaining = is_inside(second) ? tensor.width - channel : 0;
#pragma unroll
        for (int i = 0; i < kThreadChannels; i += kCount, at += kCount * tensor.channel) {
          if (i < remaining) body(second, i, reinterpret_cast<decltype(bundle)*>(at));
        }
      }
    };
    auto as = [&](auto stored) {
      using Stored = decltype(stored);
      tensor.vectors ? by(AlignedVector<Stored, 16 / sizeof(Stored)>{})
                     : by(AlignedVector<Stored, 1>{});
    };
    if (!tensor.data) return;
    if constexpr (std::is_same_v<Work, f64>) {
      as(f64{});
    } else {
      tensor.dtype == DType::f32 ? as(f32{}) : tensor.dtype == DType::f16 ? as(f16{}) : as(bf16{});
    }
  }

  const Grid& grid_;
  int64_t pairs_;
  int tile_;
  PairCoord coord_;
  int in_band_;
};

/// The warps that divide the channels of one warp tile. Each keeps its first group in registers. If
/// there are more groups than warps (`kIsWide`), it reads its later groups again in each pass.
template <bool kIsWide>
class WarpSet {
 public:
  /// `index` counts the grid's warp sets.
  const int size, index;

  __device__ explicit WarpSet(int width)
      : size(warp_set_size(width)),
        index((blockIdx.x * kNormBlockWarps + threadIdx.x / 32) / size),
        groups_(ceil_div(width, kGroupChannels)),
        rank_(threadIdx.x / 32 & (size - 1)) {}

  /// The thread's first channel, which may lie past the width.
  __device__ int channel() const { return thread_channel(rank_); }

  /// Calls `body(channel, inputs)` for each of the thread's tiles. `first` is `read(channel())`.
  template <class Inputs, class Read, class Body>
  __device__ void for_each(const Inputs& first, Read read, Body body) const {
    body(channel(), first);
#pragma unroll 1
    for (int group = rank_ + size; kIsWide && group < groups_; group += size) {
      body(thread_channel(group), read(thread_channel(group)));
    }
  }

  /// Sums over each pair's channels, in a fixed order. The block must synchronise between two calls
  /// with the same kCount, since they use the same shared memory.
  template <class Real, int kCount>
  __device__ void add_up(Real (&values)[kCount]) const {
    __shared__ Real parts[8][kNormBlockWarps][kCount];
    int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (Real sum = sum_over_lanes<4>(values[i]); lane == 0) parts[quad][warp][i] = sum;
    }
    __syncthreads();
    const auto* own = parts[quad] + (warp - rank_) + lane;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = sum_over_lanes<4>((lane < size ? own[0][i] : 0) + (size > 4 ? own[4][i] : 0));
    }
  }

 private:
  int groups_, rank_;
};

/// A warp that handles one group of a Gating's channels, in every `splits`-th warp tile.
template <class Work>
class GatingWarp {
  using Real = cudakern::Real<Work>;

 public:
  /// The factors of one element.
  struct Terms {
    Real value, gate_value, mask;
  };

  /// The inputs for a thread tile's terms, whose loads are all in flight together.
  struct Inputs {
    typename Cursor<Work>::template Bits<> value;
    typename Cursor<Work>::template Bits<Real> gate;
    PendingLoad masks[2];
  };

  const int group, split, channel;

  __device__ GatingWarp(const Gating& gating, int splits)
      : group(warp_of_grid() % groups(gating)),
        split(warp_of_grid() / groups(gating)),
        channel(thread_channel(group)),
        g_(gating),
        splits_(splits) {
#pragma unroll
    for (int i = 0; i < kThreadChannels; ++i) {
      auto of = [&, at = min(channel + i, g_.width - 1)](const Matrix& vector) {
        return pairwise::read<Real>(vector, at * vector.row);
      };
      value_biases_[i] = of(g_.value_bias), gate_biases_[i] = of(g_.gate_bias);
    }
  }

  /// The last block may have warps to spare.
  __device__ bool is_idle() const { return split >= splits_; }

  __device__ Inputs fetch(const Cursor<Work>& cursor) const {
    return {cursor.fetch(g_.value, channel),
            cursor.template fetch<Real>(g_.gate, channel),
            {{g_.mask, cursor.offset(g_.mask, 0)}, {g_.mask, cursor.offset(g_.mask, 1)}}};
  }

  /// Calls `body(second, i, terms)` for each element of the thread tile.
  template <class Body>
  __device__ void for_each(const Inputs& inputs, Body body) const {
    Real masks[2];
    for (int i : {0, 1})
      masks[i] = g_.mask.data ? inputs.masks[i].template value<Real>(g_.mask) : 1;
    for_each_in_thread_tile([&](int second, int i) {
      Real value = inputs.value.pairs[second][i] + value_biases_[i];
      Real gate_value = g_.gate.data ? sigmoid(inputs.gate.pairs[second][i] + gate_biases_[i]) : 1;
      body(second, i, Terms{value, gate_value, masks[second]});
    });
  }

 private:
  static __device__ int groups(const Gating& of) { return ceil_div(of.width, kGroupChannels); }

  static __device__ Real sigmoid(Real gate) {
    if constexpr (sizeof(Work) == 2) return __fdividef(1, 1 + __expf(-gate));
    return 1 / (1 + exp(-gate));
  }

  const Gating& g_;
  int splits_;
  Real value_biases_[kThreadChannels], gate_biases_[kThreadChannels];
};

/// Adds up a warp's sums over its pairs. `to` is (part, kCount, padded channel), or absent.
template <class Real, int kCount>
__device__ void write_column_sums(const Address& to, int64_t part, int width, int channel,
                                  const Real (&sums)[kCount][kThreadChannels]) {
  if (!to.data) return;
  int64_t pitch = round_up(width, kThreadChannels);
  Real* own = reinterpret_cast<Real*>(to.data) + part * kCount * pitch + channel;
#pragma unroll
  for (int i = 0; i < kCount * kThreadChannels; ++i) {
    Real sum = sums[i / kThreadChannels][i % kThreadChannels];
    for (int step : {4, 8, 16}) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 < 4 && channel < pitch)
      own[i / kThreadChannels * pitch + i % kThreadChannels] = sum;
  }
}

/// The entry of `kernel(Work{})` for a working type. Each caller's lambda has its own. Only with
/// kHasF16 may that type be fp16.
template <bool kHasF16 = false, class Kernel>
const Entry& entry_for(DType dtype, Kernel kernel) {
  if constexpr (kHasF16) {
    static const Entry entry(kernel(f16{}));
    if (dtype == DType::f16) return entry;
  }
  static const Entry entries[] = {Entry(kernel(bf16{})), Entry(kernel(f32{})),
                                  Entry(kernel(f64{}))};
  return entries[dtype == DType::bf16 ? 0 : dtype == DType::f32 ? 1 : 2];
}

/// The same for `kernel(Work{}, is_wide)`, which uses warp sets.
template <bool kHasF16 = false, class Kernel>
const Entry& entry_for(DType dtype, int width, Kernel kernel) {
  if (width > kNormBlockWarps * kGroupChannels) {
    return entry_for<kHasF16>(dtype, [=](auto work) { return kernel(work, std::true_type{}); });
  }
  return entry_for<kHasF16>(dtype, [=](auto work) { return kernel(work, std::false_type{}); });
}

}  // namespace cudakern::pairwise
