// Writes a warpgroup's results for one step to the planes of a and b.
//
// They are transposed into one of two shared-memory buffers. After the next barrier, eight threads
// store each channel's 128 bytes. Two ordinary stores a thread cost less than the fence, the
// election and the control flow that TMA would need.
#pragma once

#include "pairwise/fragment_io.cuh"
#include "pairwise/resident.cuh"
#include "trimul/params.hpp"

namespace cudakern::trimul {

/// In fp32, directly from the registers: eight lanes fill a sector. `step` is as in write().
CUTLASS_DEVICE void write_wide_planes(const PlaneParams& p, const PairCoord& coord,
                                      const cute::array<float, kVec2s>& products, int step) {
  bool is_banded = step >= p.steps;
  int channel = (step - (is_banded ? p.steps : 0)) * kStepChannels + position_of(0);
  char* at = (is_banded ? p.banded.data : p.full.data) +
             (int64_t{coord.item} * p.channels + channel) * p.plane_bytes +
             int64_t{coord.pair + pair_in_warp(0)} * sizeof(float);
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kVec2s / 2; ++i) {
    asm volatile(
        "{ .reg .pred p; setp.gt.s32 p, %3, %4; @p st.global.f32 [%0], %1;"
        "@p st.global.f32 [%0 + 32], %2; }" ::"l"(at),
        "f"(products[fragment_index(0, 0, i)]), "f"(products[fragment_index(1, 0, i)]),
        "r"(p.channels - channel), "r"(i / 2 * 8 + i % 2));
    at += (i % 2 ? 7 : 1) * p.plane_bytes;
  }
}

template <class Gpu>
class PlaneWriter {
  static constexpr int kLineBytes = kTilePairs * 2, kLineThreads = kLineBytes / sizeof(uint4);
  static constexpr int kLines =
      kWarpgroupThreads / kLineThreads;  // the lines that one store covers
  static constexpr int kBufferBytes = kStepChannels * kLineBytes;

 public:
  static constexpr int kBytes = 2 * kBufferBytes;

  /// A writer is made for each tile.
  CUTLASS_DEVICE PlaneWriter(const PlaneParams& params, const WarpgroupScheduler& scheduler,
                             const PairCoord& coord, char* buffers)
      : p_(params), scheduler_(scheduler) {
    // The shuffles keep these in registers, or each step would compute them again.
    auto address = [first = cute::cast_smem_ptr_to_uint(buffers)](int offset) {
      return __shfl_sync(~0u, first + offset, thread_index());
    };
    to_buffer_ = address(Gpu::storing_offset());
    from_buffer_ = address(line() * kLineBytes + (vector() ^ line() % 8) * sizeof(uint4));
    int64_t pair = coord.pair & -kTilePairs;
    in_planes_ = (int64_t{coord.item} * p_.channels + line()) * p_.plane_bytes + 2 * pair +
                 vector() * sizeof(uint4);
  }

  /// Writes the next term of `products` to a buffer. `step` counts through the full operand and
  /// then the banded one. flush() must come before each call, and after the last.
  template <class Element>
  CUTLASS_DEVICE void write(cute::array<float, kVec2s>& products, int step, int term) {
    cute::array<uint32_t, kVec2s / 2> packed;
    take_term<Element>(products, packed);
    current_ ^= kBufferBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kVec2s / 2; i += 4) {
      Gpu::store_transposed(to_buffer_ + current_ + i * 512, &packed[i]);
    }
    bool is_banded = step >= p_.steps;
    unsigned channel = (step - (is_banded ? p_.steps : 0)) * kStepChannels;
    pending_ = (is_banded ? p_.banded.data : p_.full.data) + channel * p_.plane_bytes + in_planes_ +
               term * p_.term_bytes[is_banded];
    pending_lines_ = p_.channels - channel;
    policy_ = channel < p_.cached_channels ? sm90::kEvictNormal : sm90::kEvictFirst;
  }

  /// Stores the buffer that was last written. Its barrier costs little right after a wgmma, which
  /// has already brought the warps together.
  CUTLASS_DEVICE void flush() {
    scheduler_.sync();  // this buffer is full, and the other one has been read
    auto* from = static_cast<const uint4*>(__cvta_shared_to_generic(from_buffer_ + current_));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kStepChannels; i += kLines) {
      store_vector(pending_ + i * p_.plane_bytes, from[i * kLineThreads], policy_,
                   i + line() < pending_lines_);
    }
    pending_lines_ = 0;
  }

 private:
  static CUTLASS_DEVICE int line() { return thread_index() / kLineThreads % kLines; }
  static CUTLASS_DEVICE int vector() { return thread_index() % kLineThreads; }

  const PlaneParams& p_;
  const WarpgroupScheduler& scheduler_;
  uint32_t to_buffer_, from_buffer_, current_ = 0;
  int64_t in_planes_;
  char* pending_ = nullptr;
  int pending_lines_ = 0;
  uint64_t policy_ = sm90::kEvictNormal;
};

}  // namespace cudakern::trimul
