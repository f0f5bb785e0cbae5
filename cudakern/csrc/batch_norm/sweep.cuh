// Device code that takes a thread through a Sweep, and reductions over a block.
#pragma once

#include <array>

#include "batch_norm/sweep.hpp"
#include "core/activation.cuh"
#include "core/channel_vector.cuh"
#include "core/overlap.cuh"
#include "core/prefetch.cuh"

namespace cudakern::batch_norm {

/// The sum of kCount terms, as a tree.
template <int kCount, class Term>
__device__ __forceinline__ auto add_terms(Term&& term, int first = 0) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return add_terms<kCount / 2>(term, first) + add_terms<kCount / 2>(term, first + kCount / 2);
  }
}

/// The threads lie in `rows` rows of `lanes`. Those in the first get their column's sum, always in
/// the same order. `passed` has a place for each thread.
template <class Value>
__device__ __forceinline__ Value add_rows(Value own, int rows, int lanes, Value* passed) {
  constexpr int kFanIn = 4;
  int row = threadIdx.x / lanes;
  // Each row is passed on once, so its places are never written again.
  for (int kept; rows > 1; rows = kept) {
    kept = (rows + kFanIn - 1) / kFanIn;
    if (row >= kept && row < rows) passed[threadIdx.x] = own;
    __syncthreads();
    if (row >= kept) continue;
    own = add_terms<kFanIn>([&](int i) {
      return i == 0                  ? own
             : row + i * kept < rows ? passed[threadIdx.x + i * kept * lanes]
                                     : Value{};
    });
  }
  return own;
}

/// Calls `finish(channel, total, fetch(channel))` in one thread for each of this block's channels.
/// The fetch comes first, so that its loads are in flight meanwhile.
template <class Value, class Fetch, class Finish>
__device__ __forceinline__ void add_parts(const Parts& parts, Fetch&& fetch, Finish&& finish) {
  constexpr int kLoadsInFlight = 4;
  int rows = Parts::kThreads / parts.lanes,
      channel = blockIdx.x * parts.lanes + threadIdx.x % parts.lanes;
  admit_next_kernel();  // early, so that the next one prefetches while this one adds
  wait_for_previous_kernel();
  auto fetched = fetch(min(channel, parts.channels - 1));
  __shared__ Value passed[Parts::kThreads];
  Value total{};
  for (int first = threadIdx.x / parts.lanes; first < parts.count && channel < parts.channels;
       first += kLoadsInFlight * rows) {
    Value terms[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      int64_t part = first + i * rows;
      if (part < parts.count)
        terms[i] = static_cast<const Value*>(parts.data)[part * parts.channels + channel];
    }
    total = total + ((terms[0] + terms[1]) + (terms[2] + terms[3]));
  }
  total = add_rows(total, min(rows, parts.count), parts.lanes, passed);
  if (threadIdx.x < parts.lanes && channel < parts.channels) finish(channel, total, fetched);
}

/// A channel's y = (x - mean) * scale + bias.
template <class Real>
struct ChannelNorm {
  Real mean, inverse_deviation, scale, bias;

  static __device__ ChannelNorm of(const Vectors& v, int channel) {
    Real mean = read<Real>(v.mean, channel, 0), variance = read<Real>(v.variance, channel, 1);
    Real weight = read<Real>(v.weight, channel, 1), bias = read<Real>(v.bias, channel, 0);
    return from(mean, v.variance.data ? variance + Real(v.eps) : 1, weight, bias);
  }

  /// `variance` includes eps.
  static __device__ ChannelNorm from(Real mean, Real variance, Real weight, Real bias) {
    Real inverse = 1 / sqrt(variance);
    return {mean, inverse, inverse * weight, bias};
  }
};

/// Shared memory in which a block adds up its threads' values. The padding avoids bank conflicts.
template <class Value, int kWidth, int kBlockThreads>
using Passed = Value[kWidth][kBlockThreads + 2];

/// One thread's share of a sweep.
template <class Element, int kWidth>
class SweepThread {
  using Place = std::conditional_t<(kWidth > 1), uint32_t, uint64_t>;

 public:
  using Values = AlignedVector<Element, kWidth>;

  /// Iterates over this thread's places in several images at once.
  template <int kImages>
  class Iterator {
   public:
    __device__ Iterator(const SweepThread& thread, const std::array<const Access*, kImages>& images)
        : sweep_(thread.sweep_), images_(images), place_(thread.first_place_) {
#pragma unroll
      for (int i = 0; i < kImages; ++i) {
        const Access& image = *images[i];
        addresses_[i] = image.data + (thread.block_channel_ + thread.own_) * image.channel_stride +
                        thread.first_item_ * image.item_stride +
                        int64_t(place_) * image.place_stride;
      }
    }

    __device__ __forceinline__ Values& operator[](int i) const {
      char* address = addresses_[i];
      if (kWidth == 1 && sweep_.has_crops && images_[i]->size[0])
        address += offset_in_crop(*images_[i], place_);
      __builtin_assume(__isGlobal(address));
      return *reinterpret_cast<Values*>(address);
    }

    __device__ __forceinline__ void advance() {
      place_ += Place(sweep_.place_step);
      bool wraps = place_ >= Place(sweep_.places);
      if (wraps) place_ -= Place(sweep_.places);
#pragma unroll
      for (int i = 0; i < kImages; ++i)
        addresses_[i] += wraps ? images_[i]->wrapping_step : images_[i]->step;
    }

   private:
    const Sweep& sweep_;
    std::array<const Access*, kImages> images_;
    char* addresses_[kImages];
    Place place_;
  };

  __device__ explicit SweepThread(const Sweep& sweep)
      : sweep_(sweep),
        part_(sweep.is_clustered ? blockIdx.x % sweep.parts : blockIdx.x / sweep.channel_blocks),
        block_channel_(
            (sweep.is_clustered ? blockIdx.x / sweep.parts : blockIdx.x % sweep.channel_blocks) *
            sweep.block_channels()),
        own_(sweep.along_channels ? threadIdx.x % sweep.lanes * kWidth : 0) {
    int row = threadIdx.x / sweep.lanes, first = part_ * sweep.block_places() + row;
    int places = min(sweep.places, int64_t{INT32_MAX});  // a division in 64 bits is slow
    first_item_ = first / places, first_place_ = first % places;
    bool is_busy = row < sweep.block_places() && block_channel_ + own_ < sweep.channels;
    iterations_ = is_busy ? sweep.iterations + (first < sweep.last_places) : 0;
  }

  __device__ int iterations() const { return iterations_; }
  __device__ int part() const { return part_; }
  __device__ int block_channel() const { return block_channel_; }

  template <class... Images>
  __device__ auto iterator(const Images&... images) const {
    return Iterator<sizeof...(Images)>(*this, {&images...});
  }

  /// Prefetches the block's vectors into L2, while the previous kernel ends.
  __device__ __forceinline__ void prefetch_vectors(const Vectors& v) const {
    int64_t channel = block_channel_ + int(threadIdx.x);
    if (threadIdx.x >= sweep_.block_channels() || channel >= sweep_.channels) return;
    for (const ChannelVector* each : {&v.mean, &v.variance, &v.weight, &v.bias}) {
      if (each->data) prefetch_line(static_cast<const char*>(each->data) + channel * each->stride);
    }
  }

  /// The same for this thread's first values.
  template <class... Images>
  __device__ __forceinline__ void prefetch(const Images&... images) const {
    if constexpr (kWidth > 1) (prefetch_first(images), ...);
  }

  /// Gives each of this thread's values `constants(its channel)`. The block works them out
  /// together.
  template <class Constant, class Constants>
  __device__ __forceinline__ void load_constants(Constant (&own)[kWidth],
                                                 Constants&& constants) const {
    __shared__ Constant all[kWidth][64];
    for (int i = threadIdx.x; i < sweep_.block_channels(); i += blockDim.x) {
      all[i % kWidth][i / kWidth] = constants(min(block_channel_ + i, sweep_.channels - 1));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) own[i] = all[sweep_.along_channels ? i : 0][own_ / kWidth];
  }

  /// Calls `use(values)` with the values of the `inputs` at each place, with about kLoads in
  /// flight.
  template <int kLoads, int kImages, class Use>
  __device__ __forceinline__ void for_each(Iterator<kImages> inputs, Use&& use) const {
    for_next<kLoads>(iterations_, inputs, use);
  }

  /// The same for the next `count` places.
  template <int kLoads, int kImages, class Use>
  static __device__ __forceinline__ void for_next(int count, Iterator<kImages>& inputs, Use&& use) {
    constexpr int kIterations = kLoads / kImages;
#pragma unroll 1
    for (int left = count; left > 0; left -= kIterations) {
      Values values[kIterations][kImages];
#pragma unroll
      for (int iteration = 0; iteration < kIterations; ++iteration, inputs.advance()) {
#pragma unroll
        for (int i = 0; i < kImages; ++i)
          values[iteration][i] = iteration < left ? inputs[i] : Values{};
      }
#pragma unroll
      for (int iteration = 0; iteration < kIterations && iteration < left; ++iteration)
        use(values[iteration]);
    }
  }

  /// Stores this block's totals in `parts`, which is (part, channel).
  template <class Value>
  __device__ __forceinline__ void store_part(void* parts, Value (&own)[kWidth]) const {
    __shared__ Passed<Value, kWidth, kThreads> passed;
    add_up(own, passed,
           static_cast<Value*>(parts) + int64_t{part_} * sweep_.channels + block_channel_);
  }

  /// Adds up the threads' values for each of this block's channels.
  template <class Value, class Shared>
  __device__ __forceinline__ void add_up(Value (&own)[kWidth], Shared& passed,
                                         Value* totals) const {
    int lanes = sweep_.lanes, rows = sweep_.block_places(), columns = sweep_.block_channels();
    if (!sweep_.along_channels) {
      Value total = add_terms<kWidth>([&](int i) { return own[i]; });
      total = add_rows(total, rows, 1, passed[0]);
      if (threadIdx.x == 0) totals[0] = total;
      return;
    }
    // The values are dealt out again, so that each thread adds up some of one channel's.
#pragma unroll
    for (int i = 0; i < kWidth; ++i) passed[i][threadIdx.x] = own[i];
    __syncthreads();
    int teams = max(sweep_.threads / columns, 1), team = threadIdx.x / columns;
#pragma unroll 1
    for (int first = 0; first < columns; first += blockDim.x) {
      int column = first + threadIdx.x % columns, i = min(column / lanes, kWidth - 1);
      const Value* from = passed[i] + column % lanes;
      Value total{};
#pragma unroll 1
      for (int row = team; row < rows; row += kWidth * teams) {
        total = total + add_terms<kWidth>([&](int j) {
                  return row + j * teams < rows ? from[(row + j * teams) * lanes] : Value{};
                });
      }
      if (teams > 1) {
        __syncthreads();  // `passed` has been read
        total = add_rows(total, teams, columns, passed[0]);
      }
      int channel = column % lanes * kWidth + i;
      if (team == 0 && column < columns && block_channel_ + channel < sweep_.channels)
        totals[channel] = total;
    }
  }

 private:
  __device__ __forceinline__ void prefetch_first(const Access& image) const {
    if (!image.data) return;
    auto places = iterator(image);
#pragma unroll 4
    for (int left = min(iterations_, sweep_.prefetches); left > 0; --left, places.advance())
      prefetch_line(&places[0]);
  }

  static __device__ __noinline__ int64_t offset_in_crop(const Access& image, int64_t place) {
    int64_t row = place / image.size[0];
    return place % image.size[0] * image.strides[0] + row % image.size[1] * image.strides[1] +
           row / image.size[1] * image.strides[2];
  }

  const Sweep& sweep_;
  int part_, block_channel_, own_, iterations_;
  int64_t first_item_;
  Place first_place_;
};

/// Calls `function` with a value of the element type, and the sweep's width as a constant.
template <class Function>
auto with_access(DType dtype, const Sweep& sweep, Function&& function) {
  return with_element(dtype, [&](auto element) {
    if constexpr (sizeof(element) == 2) {
      if (sweep.width == 8) return function(element, std::integral_constant<int, 8>{});
    }
    if constexpr (sizeof(element) <= 4) {
      if (sweep.width == 4) return function(element, std::integral_constant<int, 4>{});
    }
    return function(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace cudakern::batch_norm
