// A spare warp that serves one consumer's epilogue: it brings the residual and takes the result.
//
// A tile leaves in chunks of 64 channels by 32 or 64 pixels, through a ring of buffers. A buffer is
// lines of 128 bytes, a pixel each, swizzled as TMA has it; fp32 takes two such boxes.
//
//   ready[b]    buffer b is free, and holds the residual if there is one. So that is fetched as
//               many chunks ahead as there are buffers, while the main loop still runs.
//   written[b]  the consumer's four warps have put their results there.
//
// Where the tile's pixels are a run of the output's, TMA moves a chunk. A halo leaves gaps among
// them, and a transposed convolution's phase spreads them; the warp then moves 16 bytes a lane.
#pragma once

#include "conv/scheduler.cuh"
#include "core/overlap.cuh"
#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "sm90/persistent.cuh"

namespace cudakern::conv {

constexpr int kLineBytes = 128;

/// Read anew each time, so that what follows from it is not hoisted out of loops and then spilled.
CUTLASS_DEVICE unsigned lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

/// The buffers lie just before this, in what the stages leave of the pool.
struct Buffers {
  cutlass::arch::ClusterTransactionBarrier ready[2][kMostBuffers];
  cutlass::arch::ClusterBarrier written[2][kMostBuffers];

  CUTLASS_DEVICE char* first(int consumer, int count, int bytes) {
    return reinterpret_cast<char*>(this) - (consumer + 1) * count * bytes;
  }
};

template <class Tiling>
struct Chunks {
  static constexpr int kElementBytes = sizeof(typename Tiling::Element);
  static constexpr int kPixels = chunk_pixels(Tiling::kN, kElementBytes);
  static constexpr int kBoxes = kBlockChannels * kElementBytes / kLineBytes;
  static constexpr int kBoxBytes = kPixels * kLineBytes, kBytes = kBoxes * kBoxBytes;
  static constexpr int kPerPass = Tiling::kN / kPixels, kPerTile = kPerPass * Tiling::kPasses;
  static_assert(Tiling::kN % kPixels == 0, "a tile is whole chunks");

  /// A consumer's first channel in a pass, within its group.
  static CUTLASS_DEVICE int first_row(const Work& work, int consumer, int pass) {
    return work.m * Tiling::kM + pass * Tiling::kPassRows +
           consumer % Tiling::kConsumersPerTile * kBlockChannels;
  }
};

/// The output's pixel for one of the raster's; -1 if there is none.
CUTLASS_DEVICE int destination(const ChannelEpilogueParams& params, int phase, int pixel) {
  Point point = params.raster.locate(pixel);
  bool is_inside = point.item < params.batch;
  unsigned index = point.item;
  CUTLASS_PRAGMA_UNROLL
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    int at = point.at[axis] * params.scale[axis] + params.shifts[phase][axis];
    is_inside &= at < params.size[axis];
    index = index * params.size[axis] + at;
  }
  return is_inside ? int(index) : -1;
}

template <class Tiling>
class Courier {
  using Chunk = Chunks<Tiling>;
  using Params = ChannelEpilogueParams;

 public:
  static CUTLASS_DEVICE void init_barriers(Buffers& buffers) {
    if (int lane = threadIdx.x % 32; lane < 2 * kMostBuffers) {
      buffers.ready[lane % 2][lane / 2].init(1);
      buffers.written[lane % 2][lane / 2].init(4);
    }
  }

  /// `tiles` are those of `consumer`.
  CUTLASS_DEVICE Courier(const Params& params, Buffers& buffers, Scheduler tiles, int consumer)
      : params_(params), buffers_(buffers), tiles_(tiles), consumer_(consumer) {}

  CUTLASS_DEVICE void run() {
    if (params_.partial_sums) return;
    int count = params_.buffers;
    // With buffers to spare, one store is still under way when the next starts.
    int lag = params_.is_flat && count >= 3;
    sm90::Position<int> position{count};
    int prepared = 0, next = 0;
    wait_for_previous_kernel();
    // Chunks count from the start of the current tile.
    for (; tiles_.has_work(); tiles_.advance(), prepared -= Chunk::kPerTile) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int chunk = 0; chunk < Chunk::kPerTile; ++chunk, ++position) {
        CUTLASS_PRAGMA_NO_UNROLL
        for (; prepared < chunk + count - lag;
             ++prepared, next = next + 1 == count ? 0 : next + 1) {
          if (tiles_.has_work(prepared / Chunk::kPerTile)) prepare(prepared, next);
        }
        Place place = locate(chunk);
        buffers_.written[consumer_][position.index].wait(position.phase);
        deliver(place, buffer(position.index));
        if (threadIdx.x % 32 == 0) lag ? cute::tma_store_wait<1>() : cute::tma_store_wait<0>();
        __syncwarp();
      }
    }
    if (threadIdx.x % 32 == 0) cute::tma_store_wait<0>();  // shared memory must outlive its readers
  }

 private:
  struct Place {
    int channel, channels;  // the first, and how many are left from there
    int pixel, phase;
  };

  CUTLASS_DEVICE char* buffer(int index) const {
    return buffers_.first(consumer_, params_.buffers, Chunk::kBytes) + index * Chunk::kBytes;
  }

  CUTLASS_DEVICE Place locate(unsigned chunk) const {
    Work work = tiles_.work(chunk / Chunk::kPerTile);
    int row = Chunk::first_row(work, consumer_, chunk % Chunk::kPerTile / Chunk::kPerPass);
    return {group_of(work) * params_.group_channels + row, params_.group_channels - row,
            int(work.n * Tiling::kN + chunk % Chunk::kPerPass * Chunk::kPixels), phase_of(work)};
  }

  CUTLASS_DEVICE void prepare(int chunk, int index) {
    auto& ready = buffers_.ready[consumer_][index];
    bool leads = threadIdx.x % 32 == 0;
    if (params_.residual) {
      Place place = locate(chunk);
      if (params_.is_flat) {
        for_each_box(place, buffer(index), [&](char* box, int channel) {
          ready.expect_transaction(Chunk::kBoxBytes);
          cute::SM90_TMA_LOAD_4D::copy(&params_.residual_map, reinterpret_cast<uint64_t*>(&ready),
                                       sm90::kEvictNormal, box, channel, place.pixel, 0, 0);
        });
      } else {
        for_each_vector(place, buffer(index), [&](char* line, int64_t offset, bool is_inside) {
          if (!is_inside) return;
          asm volatile(
              "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(line)),
              "l"(params_.residual + offset)
              : "memory");
        });
        // Holds the barrier back until this lane's copies have landed.
        asm volatile(
            "cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(&ready))
            : "memory");
      }
      __syncwarp();
    }
    if (leads) ready.arrive();
  }

  CUTLASS_DEVICE void deliver(const Place& place, char* from) const {
    if (params_.is_flat) {
      for_each_box(place, from, [&](char* box, int channel) {
        cute::SM90_TMA_STORE_4D::copy(&params_.out_map, box, channel, place.pixel, 0, 0);
      });
      if (threadIdx.x % 32 == 0) cute::tma_store_arrive();
    } else {
      for_each_vector(place, from, [&](char* line, int64_t offset, bool is_inside) {
        uint4 bits = *reinterpret_cast<const uint4*>(line);
        if (is_inside) __stwb(reinterpret_cast<uint4*>(params_.out + offset), bits);
      });
    }
  }

  template <class Body>
  CUTLASS_DEVICE void for_each_box(const Place& place, char* buffer, Body&& body) const {
    constexpr int kWidth = kLineBytes / Chunk::kElementBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int box = 0; box < Chunk::kBoxes; ++box) {
      if (threadIdx.x % 32 == 0 && box * kWidth < place.channels) {
        body(buffer + box * Chunk::kBoxBytes, place.channel + box * kWidth);
      }
    }
  }

  /// Eight lanes take a line. `body` gets its address here, and its offset in the output.
  template <class Body>
  CUTLASS_DEVICE void for_each_vector(const Place& place, char* buffer, Body&& body) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int part = 0; part < Chunk::kBytes / (32 * kLineBytes); ++part) {
      unsigned lane = conv::lane();
      int first = part * 32 % Chunk::kPixels,
          byte = part * 32 / Chunk::kPixels * kLineBytes + lane % 8 * 16;
      int mine = destination(params_, place.phase, place.pixel + first + lane);
      bool has_channels = int(byte) < place.channels * Chunk::kElementBytes;
      unsigned start = place.channel * Chunk::kElementBytes + byte;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        int line = 4 * i + lane / 8, pixel = __shfl_sync(~0u, mine, line);
        body(buffer + (part * 32 + line) * kLineBytes + (lane ^ line) % 8 * 16,
             uint64_t{unsigned(pixel)} * unsigned(params_.pitch_bytes) + start,
             has_channels && pixel >= 0);
      }
    }
  }

  const Params& params_;
  Buffers& buffers_;
  Scheduler tiles_;
  int consumer_;
};

}  // namespace cudakern::conv
