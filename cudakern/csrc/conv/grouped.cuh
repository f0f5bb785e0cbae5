// A 3 x 3 convolution in groups of 8, 16 or 32 channels, on mma.sync. It multiplies no zeros
// between groups, and reads each pixel of the input once.
//
// A block takes 64 channels of a run of consecutive outputs. The input's pixels stream through a
// ring in shared memory, two chunks of outputs ahead. Each warp keeps the filters of 16 channels in
// registers, and for each tap ldmatrix gathers 16 pixels from the ring, or zeros for the padding.
//
//   | the ring: 512 pixels, whose second half first holds the filters | zeros |
#pragma once

#include "conv/affine.cuh"
#include "conv/grouped.hpp"
#include "core/activation.cuh"
#include "core/overlap.cuh"
#include "core/shared_memory.cuh"
#include "sm80/copy.cuh"
#include "sm80/tiling.cuh"

namespace cudakern::conv {

/// The input's pixels are counted from the block's first corner, which may lie in the padding.
template <class Element, int kGroupWidth>
class GroupedBlock {
  using Params = GroupedParams;
  static constexpr int kBytes = sm80::kVectorBytes, kTile = Params::kTilePixels;
  static constexpr int kTaps = Params::kTaps * Params::kTaps, kRing = Params::kRingPixels;
  static constexpr int kVectors = Params::kChannels * sizeof(Element) / kBytes;
  static constexpr int kPitch = (kVectors + 1) * kBytes;  // the padding avoids bank conflicts
  static constexpr int kFilterBytes = kTaps * kGroupWidth * sizeof(Element);  // of one channel
  static constexpr bool kHasTwoGroups = kGroupWidth == 8;                     // in a warp
  static constexpr int kSteps = kHasTwoGroups ? 1 : kGroupWidth / 16;
  static_assert(Params::kChannels * kFilterBytes <= kRing / 2 * kPitch, "the filters must fit");
  static_assert(Params::kThreads == kTile * kVectors, "a block copies a tile's pixels at a time");

 public:
  struct SharedStorage {
    alignas(kBytes) char ring[kRing][kPitch];
    uint4 zeros[4];
  };

  CUTLASS_DEVICE GroupedBlock(const Params& p, SharedStorage& shared) : p_(p), shared_(shared) {
    int run;
    p.channel_blocks(run, block_channel_, blockIdx.x);
    block_channel_ *= Params::kChannels;
    first_ = run * p.block_pixels, end_ = first_ + min(p.block_pixels, p.out_pixels - first_);
    origin_ = index_of(corner_of(first_));
  }

  CUTLASS_DEVICE void run() {
    if (threadIdx.x < 4) shared_.zeros[threadIdx.x] = {};
    wait_for_previous_kernel();
    admit_next_kernel();
    copy_filters();
    copy_pixels(min(pixels_for(first_ + Params::kChunksAhead * p_.chunk_pixels), kRing / 2));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i)
      affines_[i] = ScaleShift<float>::of(p_.affine, min(channel_of(i), p_.channels - 1));
    cute::cp_async_wait<0>();
    __syncthreads();
    p_.is_transposed ? load_filters<true>() : load_filters<false>();
    __syncthreads();  // the ring's second half is free

    for (int ahead = 1; ahead <= Params::kChunksAhead; ++ahead)
      copy_pixels(pixels_for(first_ + ahead * p_.chunk_pixels));
    CUTLASS_PRAGMA_NO_UNROLL
    for (int chunk = first_; chunk < end_; chunk += p_.chunk_pixels) {
      cute::cp_async_wait<Params::kChunksAhead - 1>();
      __syncthreads();  // this chunk's pixels have arrived, and the last one's have been read
      copy_pixels(pixels_for(chunk + (Params::kChunksAhead + 1) * p_.chunk_pixels));
      if (block_channel_ + warp_channel() >= p_.channels) continue;
      CUTLASS_PRAGMA_NO_UNROLL
      for (int tile = chunk; tile < min(chunk + p_.chunk_pixels, end_); tile += kTile) {
        float sums[8] = {};
        multiply(tile, sums);
        store(tile, sums);
      }
    }
  }

 private:
  static CUTLASS_DEVICE int lane() { return threadIdx.x % 32; }
  static CUTLASS_DEVICE uint32_t address(const void* at) { return cute::cast_smem_ptr_to_uint(at); }

  /// Within the block's: this warp's first channel, and the first that it reads.
  static CUTLASS_DEVICE int warp_channel() { return threadIdx.x / 32 * 16; }
  static CUTLASS_DEVICE int group_channel() { return warp_channel() & -kGroupWidth; }

  /// One of this lane's four channels of the result.
  CUTLASS_DEVICE int channel_of(int i) const {
    return block_channel_ + warp_channel() + i / 2 * 8 + lane() % 4 * 2 + i % 2;
  }

  /// The pixel under an output's first tap.
  CUTLASS_DEVICE Point corner_of(int output) const {
    Point point = p_.out_raster.locate(output);
    for (int i : {0, 1}) point.at[i] = point.at[i] * p_.stride[i] - p_.padding[i];
    return point;
  }

  /// In unsigned arithmetic, since only differences are sure to fit.
  CUTLASS_DEVICE uint32_t index_of(const Point& point) const {
    return (uint32_t(point.item) * p_.in_size[1] + point.at[1]) * p_.in_size[0] + point.at[0];
  }

  /// The number of pixels that the block's outputs before `end` read.
  CUTLASS_DEVICE int pixels_for(int end) const {
    int last_corner = index_of(corner_of(min(end, end_) - 1)) - origin_;
    return last_corner + (Params::kTaps - 1) * p_.in_size[0] + Params::kTaps;
  }

  CUTLASS_DEVICE void copy_filters() const {
    int bytes = min(Params::kChannels, p_.channels - block_channel_) * kFilterBytes;
    const char* from = p_.filter + int64_t{block_channel_} * kFilterBytes;
    for (int i = threadIdx.x * kBytes; i < bytes; i += Params::kThreads * kBytes)
      sm80::copy_async(address(shared_.ring[kRing / 2]) + i, {from + i, kBytes});
  }

  /// Starts one group of copies, which may be empty.
  CUTLASS_DEVICE void copy_pixels(int count) {
    int vector = threadIdx.x % kVectors,
        channel = block_channel_ + vector * kBytes / sizeof(Element);
    CUTLASS_PRAGMA_NO_UNROLL
    for (; copied_ < count; copied_ += kTile) {
      uint32_t own = copied_ + threadIdx.x / kVectors, pixel = origin_ + own;
      bool is_inside = pixel < uint32_t(p_.in_pixels) && channel < p_.channels;
      sm80::copy_async(address(shared_.ring[own % kRing] + vector * kBytes),
                       {p_.in + (int64_t{pixel} * p_.channels + channel) * sizeof(Element),
                        is_inside ? kBytes : 0});
    }
    cute::cp_async_fence();
  }

  /// A transposed filter has a line for each input channel, and its taps are in reverse.
  template <bool kIsTransposed>
  CUTLASS_DEVICE void load_filters() {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kTaps * kSteps; ++i) {
      int tap = i / kSteps, out = warp_channel() + lane() / 16 * 8;
      int in = kHasTwoGroups ? out : group_channel() + i % kSteps * 16 + lane() / 8 % 2 * 8;
      int line = (kIsTransposed ? in : out) + lane() % 8;
      int column = (kIsTransposed ? kTaps - 1 - tap : tap) * kGroupWidth +
                   (kIsTransposed ? out : in) % kGroupWidth;
      sm80::load_block<kIsTransposed>(
          address(shared_.ring[kRing / 2]) + line * kFilterBytes + column * sizeof(Element),
          filters_[tap][i % kSteps]);
    }
  }

  CUTLASS_DEVICE void multiply(int tile, float (&sums)[8]) const {
    Point corner = corner_of(min(tile + lane() % kTile, end_ - 1));
    uint32_t first = index_of(corner) - origin_, zeros = address(shared_.zeros);
    uint32_t own = address(shared_.ring) + group_channel() * sizeof(Element) + lane() / 16 * kBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      int across = tap % Params::kTaps, down = tap / Params::kTaps;
      bool is_inside = unsigned(corner.at[0] + across) < p_.in_size[0] &&
                       unsigned(corner.at[1] + down) < p_.in_size[1];
      uint32_t line = own + (first + down * p_.in_size[0] + across) % kRing * kPitch;
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        sm80::Block pixels;
        sm80::load_block<false>((is_inside ? line : zeros) + step * sm80::kStepBytes, pixels);
        multiply_add(pixels, filters_[tap][step], sums);
      }
    }
  }

  static CUTLASS_DEVICE void multiply_add(const sm80::Block& pixels, const sm80::Block& filters,
                                          float (&sums)[8]) {
    if constexpr (kHasTwoGroups) {
      using Atom =
          std::conditional_t<std::is_same_v<Element, bf16>, cute::SM80_16x8x8_F32BF16BF16F32_TN,
                             cute::SM80_16x8x8_F32F16F16F32_TN>;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; i += 2) {
        float* c = sums + 2 * i;
        Atom::fma(c[0], c[1], c[2], c[3], pixels[i], pixels[i + 1], filters[i], c[0], c[1], c[2],
                  c[3]);
      }
    } else {
      sm80::multiply_add<Element>(pixels, filters, sums);
    }
  }

  /// Neighbouring lanes exchange a pair of channels, so that a store fills whole sectors.
  CUTLASS_DEVICE void store(int tile, float (&sums)[8]) const {
    using Pair = AlignedVector<Element, 2>;
    auto pixel_of = [&](int second) { return tile + lane() / 4 + 8 * second; };
    auto offset_of = [&](int second) {
      return int64_t{pixel_of(second)} * p_.channels + channel_of(0);
    };
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) sums[i] = affines_[i / 4 * 2 + i % 2](sums[i]);
    if (auto* residual = reinterpret_cast<const Element*>(p_.residual)) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        Pair pair =
            pixel_of(i % 2) < end_ ? Pair::load(residual + offset_of(i % 2) + i / 2 * 8) : Pair{};
        sums[2 * i] += pair[0], sums[2 * i + 1] += pair[1];
      }
    }
    auto rounded = activate<Element>(p_.activation, sums);
    bool is_odd = lane() % 2;
    CUTLASS_PRAGMA_UNROLL
    for (int second : {0, 1}) {
      uint32_t low = rounded.words[second], high = rounded.words[2 + second];
      uint32_t other = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
      Element* to = reinterpret_cast<Element*>(p_.out) + offset_of(second) + is_odd * 6;
      if (pixel_of(second) < end_)
        *reinterpret_cast<uint2*>(to) = is_odd ? uint2{other, high} : uint2{low, other};
    }
  }

  const Params& p_;
  SharedStorage& shared_;
  int block_channel_, first_, end_, copied_ = 0;
  uint32_t origin_;
  sm80::Block filters_[kTaps][kSteps];
  ScaleShift<float> affines_[4];
};

template <class Element, int kGroupWidth>
__global__ void __launch_bounds__(GroupedParams::kThreads, GroupedParams::kMostBlocksPerSm)
    grouped_kernel(const __grid_constant__ GroupedParams p) {
  using Block = GroupedBlock<Element, kGroupWidth>;
  Block(p, shared_memory<typename Block::SharedStorage>()).run();
}

template <class Element, int kGroupWidth, int kSharedBytes>
const Kernel& grouped_variant() {
  static_assert(sizeof(typename GroupedBlock<Element, kGroupWidth>::SharedStorage) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernel");
  static const GroupedKernel kernel(dtype_of<Element>(), kGroupWidth,
                                    grouped_kernel<Element, kGroupWidth>, kSharedBytes);
  return kernel;
}

}  // namespace cudakern::conv
