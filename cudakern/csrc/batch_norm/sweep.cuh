// The device's half of Sweep, and sums over a block.
#pragma once

#include "batch_norm/sweep.hpp"
#include "core/activation.cuh"
#include "core/channel_vector.cuh"
#include "core/overlap.cuh"

namespace cudakern::batch_norm {

/// Adds up the `rows` rows of a matrix in shared memory into the first, always in the same order.
template <class Value>
__device__ void add_rows(Value* matrix, int rows, int columns) {
  __syncthreads();
  while (rows > 1) {
    int kept = (rows + 1) / 2;
    for (int i = threadIdx.x; i < (rows - kept) * columns; i += blockDim.x) {
      matrix[i] = matrix[i] + matrix[i + kept * columns];
    }
    rows = kept;
    __syncthreads();
  }
}

/// Calls `finish(channel, total)` in one thread for each of this block's channels.
template <class Value, class Finish>
__device__ __forceinline__ void add_parts(const Parts& parts, Finish&& finish) {
  constexpr int kLoadsInFlight = 4;
  __shared__ Value totals[Parts::kThreads];
  int rows = Parts::kThreads / parts.lanes,
      channel = blockIdx.x * parts.lanes + threadIdx.x % parts.lanes;
  wait_for_previous_kernel();
  admit_next_kernel();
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
  totals[threadIdx.x] = total;
  add_rows(totals, min(rows, parts.count), parts.lanes);
  if (threadIdx.x < parts.lanes && channel < parts.channels) finish(channel, totals[threadIdx.x]);
}

/// A channel's y = (x - mean) * scale + bias.
template <class Real>
struct Standard {
  Real mean, inverse_deviation, scale, bias;

  static __device__ Standard of(const Vectors& v, int channel) {
    Real mean = read<Real>(v.mean, channel, 0), variance = read<Real>(v.variance, channel, 1);
    Real weight = read<Real>(v.weight, channel, 1), bias = read<Real>(v.bias, channel, 0);
    Real inverse = v.variance.data ? 1 / sqrt(variance + Real(v.eps)) : 1;
    return {mean, inverse, inverse * weight, bias};
  }
};

/// One thread's way through a sweep.
template <class Element, int kWidth>
class Sweeper {
 public:
  using Values = Bundle<Element, kWidth>;

  struct Spot {
    int64_t item, place;
  };

  __device__ explicit Sweeper(const Sweep& sweep)
      : sweep_(sweep),
        part_(blockIdx.x / sweep.channel_blocks),
        block_channel_(blockIdx.x % sweep.channel_blocks * sweep.block_channels()),
        own_(sweep.along_channels ? threadIdx.x % sweep.lanes * kWidth : 0) {}

  /// Gives each of this thread's values `constants(its channel)`. The block works them out
  /// together.
  template <class Constant, class Constants>
  __device__ __forceinline__ void spread(Constant (&own)[kWidth], Constants&& constants) const {
    __shared__ Constant all[kWidth > 1 ? 64 * kWidth : 64];
    for (int i = threadIdx.x; i < sweep_.block_channels(); i += kThreads) {
      all[i] = constants(min(block_channel_ + i, sweep_.channels - 1));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) own[i] = all[sweep_.along_channels ? own_ + i : 0];
  }

  /// Calls `use(spot, fetch(spot))` for each of this thread's spots, with several fetches in
  /// flight.
  template <int kInFlight, class Fetch, class Use>
  __device__ __forceinline__ void for_each(Fetch&& fetch, Use&& use) const {
    int row = threadIdx.x / sweep_.lanes;
    if (row >= sweep_.block_places() || block_channel_ + own_ >= sweep_.channels) return;
    int64_t first = part_ * sweep_.block_places() + row;
    Spot next{first / sweep_.places, first % sweep_.places};
    while (next.item < sweep_.items) {
      Spot spot = next;
      decltype(fetch(next)) fetched[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, advance(next)) {
        if (next.item < sweep_.items) fetched[i] = fetch(next);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, advance(spot)) {
        if (spot.item < sweep_.items) use(spot, fetched[i]);
      }
    }
  }

  __device__ __forceinline__ Values& at(const Access& image, const Spot& spot) const {
    char* address =
        image.data + (block_channel_ + own_) * image.channel_stride + spot.item * image.item_stride;
    address += kWidth == 1 && image.size[0] ? offset_in_crop(image, spot.place)
                                            : spot.place * image.place_stride;
    __builtin_assume(__isGlobal(address));
    return *reinterpret_cast<Values*>(address);
  }

  /// Zeros, if the image is absent.
  __device__ __forceinline__ Values load(const Access& image, const Spot& spot) const {
    return image.data ? at(image, spot) : Values{};
  }

  /// Adds up the threads' `own(i)` for each channel, and stores this block's part.
  template <class Value, class Own>
  __device__ __forceinline__ void store_part(Value* parts, Own&& own) const {
    __shared__ Value all[kThreads * kWidth];
    int channels = sweep_.block_channels();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) all[threadIdx.x * kWidth + i] = own(i);
    add_rows(all, sweep_.along_channels ? sweep_.block_places() : kThreads * kWidth, channels);
    for (int i = threadIdx.x; i < channels && block_channel_ + i < sweep_.channels; i += kThreads) {
      parts[int64_t{part_} * sweep_.channels + block_channel_ + i] = all[i];
    }
  }

 private:
  __device__ __forceinline__ void advance(Spot& spot) const {
    spot.item += sweep_.item_step, spot.place += sweep_.place_step;
    if (spot.place >= sweep_.places) ++spot.item, spot.place -= sweep_.places;
  }

  static __device__ __noinline__ int64_t offset_in_crop(const Access& image, int64_t place) {
    int64_t row = place / image.size[0];
    return place % image.size[0] * image.strides[0] + row % image.size[1] * image.strides[1] +
           row / image.size[1] * image.strides[2];
  }

  const Sweep& sweep_;
  int part_, block_channel_, own_;
};

/// Calls `function` with a value of the element type, and the sweep's width as a constant.
template <class Function>
auto with_access(DType dtype, const Sweep& sweep, Function&& function) {
  return with_element(dtype, [&](auto element) {
    constexpr int kWide = sizeof(element) == 8 ? 1 : 16 / sizeof(element);
    if (sweep.width > 1) return function(element, std::integral_constant<int, kWide>{});
    return function(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace cudakern::batch_norm
