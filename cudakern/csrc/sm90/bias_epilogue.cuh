// Epilogue policy: adds a bias to the accumulator, rounds once, and stores it.
//
// Each warp works alone on its 16 rows, so no barrier spans the warpgroup. It moves 16 x Width
// chunks through its own ring of buffers, and TMA clips them at the edges:
//
//   registers --stmatrix--> | buffer 0 | buffer 1 | --TMA--> global memory
//
// If the output's columns are contiguous, as with swapped operands, stmatrix transposes the chunk.
// Other outputs (fp32, partial sums, unaligned) go straight from the registers.
// A lane holds rows lane / 4 and lane / 4 + 8, and columns 2 * (lane % 4) + {0, 1} of every 8.
#pragma once

#include "core/pairs.cuh"
#include "cute/arch/copy_sm90.hpp"
#include "cute/arch/copy_sm90_tma.hpp"
#include "sm90/tile_scheduler.cuh"
#include "sm90/tiling.cuh"

namespace cudakern::sm90 {

template <class Tiling, int kBuffers>
class BiasEpilogue {
  using Element = typename Tiling::Element;
  using Accumulator = typename Tiling::Accumulator;
  static constexpr int kN = Tiling::kN;
  static constexpr int kPasses = Tiling::kPasses;
  static constexpr int kWidth = chunk_width(kN);
  static constexpr int kBiasRegisters = cute::max(cute::ceil_div(kN, 32), 2 * kPasses);

 public:
  using Params = EpilogueParams;
  using Courier = void;

  struct Storage {
    alignas(1024) Element buffers[4 * Tiling::kConsumers][kBuffers][kWarpRows * kWidth];
  };

  /// A warp's share of the bias. It is loaded before the main loop, which hides the latency.
  struct Fetched {
    Element bias[kBiasRegisters];
  };

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    if (params.by_tma()) cute::prefetch_tma_descriptor(&params.map);
  }

  /// `warp` counts the consumers' warps from 0.
  CUTLASS_DEVICE BiasEpilogue(const Params& params, Storage& storage, int warp)
      : params_(params),
        buffers_(storage.buffers[warp][0]),
        lane_(threadIdx.x % 32),
        warp_row_(warp % (4 * Tiling::kConsumersPerTile) * kWarpRows) {}

  CUTLASS_DEVICE Fetched fetch(const Work& work) const {
    Fetched fetched{};
    auto* bias = static_cast<const Element*>(params_.bias);
    if (!bias) return fetched;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBiasRegisters; ++i) {
      // By column, the lanes hold 32 columns a register and trade them later.
      int index = params_.bias_by_row ? row(work, i / 2) + lane_ / 4 + i % 2 * 8
                                      : work.n * kN + i * 32 + lane_;
      int extent = params_.bias_by_row ? params_.m : params_.n;
      if (index < extent) fetched.bias[i] = bias[index * params_.bias_stride];
    }
    return fetched;
  }

  CUTLASS_DEVICE void store(const Work& work, Accumulator& sums, const Fetched& fetched) {
    if (params_.bias) add_bias(sums, fetched);
    if (params_.store == Store::tma_rows) {
      store_by_tma<false>(work, sums);
    } else if (params_.store == Store::tma_columns) {
      store_by_tma<true>(work, sums);
    } else if (params_.store == Store::float_pairs) {
      store_directly<float, true>(work, sums);
    } else if (params_.store == Store::scalar) {
      store_directly<Element, false>(work, sums);
    } else {
      store_directly<float, false>(work, sums);
    }
  }

  /// Shared memory must outlive the stores that read it.
  CUTLASS_DEVICE void finish() const {
    if (lane_ == 0) cute::tma_store_wait<0>();
  }

 private:
  /// The first of this warp's rows in a pass.
  CUTLASS_DEVICE int row(const Work& work, int pass) const {
    return work.m * Tiling::kM + pass * Tiling::kPassRows + warp_row_;
  }

  CUTLASS_DEVICE void add_bias(Accumulator& sums, const Fetched& fetched) const {
    if (params_.bias_by_row) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < cute::size(sums); ++i) {
        sums(i) += float(fetched.bias[i / (kN / 2) * 2 + i / 2 % 2]);
      }
      return;
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kN / 4; ++i) {
      int group = i / 2, column = i % 2;
      int holder = group % 4 * 8 + lane_ % 4 * 2 + column;
      float bias = __shfl_sync(~0u, float(fetched.bias[group / 4]), holder);
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < 2 * kPasses; ++r) sums(4 * group + r % 2 * 2 + column, r / 2, 0) += bias;
    }
  }

  template <bool kTransposed>
  CUTLASS_DEVICE void store_by_tma(const Work& work, const Accumulator& sums) {
    using StoreMatrices =
        std::conditional_t<kTransposed, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    constexpr int kPitch = kTransposed ? kWarpRows : kWidth;
    // TMA's swizzle, on element offsets. It spreads stmatrix's 8 rows over all the banks.
    constexpr cute::Swizzle<cute::log_2(unsigned(kPitch / 8)), 3, 3> swizzle;
    // Each lane addresses a line of one of four 8 x 8 matrices, which go down and then across.
    int down = lane_ / 8 % 2 * 8, across = lane_ / 16 * 8, line = lane_ % 8;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPasses * (kN / kWidth); ++i) {
      int pass = i / (kN / kWidth), first_column = i % (kN / kWidth) * kWidth;
      Element* buffer = buffers_ + next_buffer_ * kWarpRows * kWidth;
      next_buffer_ = next_buffer_ + 1 == kBuffers ? 0 : next_buffer_ + 1;
      if (lane_ == 0) cute::tma_store_wait<kBuffers - 1>();  // the buffer's last store has read it
      __syncwarp();

      CUTLASS_PRAGMA_UNROLL
      for (int column = 0; column < kWidth; column += 16) {
        auto pair = [&](int j) {
          int first = (first_column + column) / 2 + 2 * j;
          return round_pair<Element>(sums(first, pass, 0), sums(first + 1, pass, 0));
        };
        Element* to = buffer + swizzle(kTransposed ? (column + across + line) * kPitch + down
                                                   : (down + line) * kPitch + column + across);
        StoreMatrices::copy(pair(0), pair(1), pair(2), pair(3),
                            *reinterpret_cast<cute::uint128_t*>(to));
      }
      cute::tma_store_fence();  // TMA reads through the async proxy
      __syncwarp();
      if (lane_ == 0) {
        int m = row(work, pass), n = work.n * kN + first_column;
        cute::SM90_TMA_STORE_4D::copy(&params_.map, buffer, kTransposed ? m : n,
                                      kTransposed ? n : m, work.batch[0], work.batch[1]);
        cute::tma_store_arrive();
      }
    }
  }

  template <class Out, bool kPairs>
  CUTLASS_DEVICE void store_directly(const Work& work, const Accumulator& sums) const {
    const Params& p = params_;
    int first_column = work.n * kN + lane_ % 4 * 2;
    Out* origin = static_cast<Out*>(p.out) + work.split * p.split_stride +
                  work.batch[0] * p.batch_strides[0] + work.batch[1] * p.batch_strides[1] +
                  first_column * p.column_stride;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < 2 * kPasses; ++r) {
      int m = row(work, r / 2) + lane_ / 4 + r % 2 * 8;
      int columns = m < p.m ? p.n - first_column : 0;
      Out* to = origin + m * p.row_stride;
      CUTLASS_PRAGMA_UNROLL
      for (int column = 0; column < kN; column += 8) {
        float left = sums(column / 2 + r % 2 * 2, r / 2, 0);
        float right = sums(column / 2 + r % 2 * 2 + 1, r / 2, 0);
        if constexpr (kPairs) {
          if (column < columns) *reinterpret_cast<float2*>(to + column) = {left, right};
        } else {
          if (column < columns) to[0] = Out(left);
          if (column + 1 < columns) to[p.column_stride] = Out(right);
          to += 8 * p.column_stride;
        }
      }
    }
  }

  const Params& params_;
  Element* buffers_;
  int lane_, warp_row_;
  int next_buffer_ = 0;
};

}  // namespace cudakern::sm90
