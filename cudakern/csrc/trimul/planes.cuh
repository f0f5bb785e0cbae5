// A warpgroup's way from a step's products to the planes of a and b.
//
// They are transposed into one of two buffers. After the next barrier, eight threads store
// each channel's 128 bytes. Two plain stores a thread cost less than the fence, the election and
// the branches that TMA would need.
#pragma once

#include "trimul/lines.cuh"
#include "trimul/resident.cuh"

namespace cudakern::trimul {

template <class Gpu>
class PlaneWriter {
  static constexpr int kLineBytes = kTilePixels * 2, kLineThreads = kLineBytes / sizeof(uint4);
  static constexpr int kLines = kWarpgroupThreads / kLineThreads;  // that one store covers
  static constexpr int kBufferBytes = kStepChannels * kLineBytes;

 public:
  static constexpr int kBytes = 2 * kBufferBytes;

  /// Serves one tile.
  CUTLASS_DEVICE PlaneWriter(const PlaneParams& params, const Walk& walk, const Place& place,
                             char* buffers)
      : p_(params), walk_(walk) {
    // The shuffles keep these in registers, or each step would compute them again.
    auto address = [first = cute::cast_smem_ptr_to_uint(buffers)](int offset) {
      return __shfl_sync(~0u, first + offset, thread_index());
    };
    to_buffer_ = address(Gpu::storing_offset());
    from_buffer_ = address(line() * kLineBytes + (piece() ^ line() % 8) * sizeof(uint4));
    int64_t pixel = place.pixel & -kTilePixels;
    in_planes_ = (int64_t{place.item} * p_.channels + line()) * p_.plane_bytes + 2 * pixel +
                 piece() * sizeof(uint4);
  }

  /// Takes the next term of `products`. `step` counts through the whole and then the block.
  /// flush() must come before each call, and after the last.
  template <class Element>
  CUTLASS_DEVICE void write(cute::array<float, kPairs>& products, int step, int term) {
    cute::array<uint32_t, kPairs / 2> pairs;
    take_term<Element>(products, pairs);
    current_ ^= kBufferBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kPairs / 2; i += 4) {
      Gpu::store_transposed(to_buffer_ + current_ + i * 512, &pairs[i]);
    }
    bool is_block = step >= p_.steps;
    unsigned channel = (step - (is_block ? p_.steps : 0)) * kStepChannels;
    pending_ = (is_block ? p_.block.data : p_.whole.data) + channel * p_.plane_bytes + in_planes_ +
               term * p_.term_bytes[is_block];
    pending_lines_ = p_.channels - channel;
    policy_ = channel < p_.cached_channels ? sm90::kEvictNormal : sm90::kEvictFirst;
  }

  /// Stores what was last written. It costs little right after a wgmma, which aligns the warps.
  CUTLASS_DEVICE void flush() {
    walk_.sync();  // this buffer is full, and the other one has been read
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
  static CUTLASS_DEVICE int piece() { return thread_index() % kLineThreads; }

  const PlaneParams& p_;
  const Walk& walk_;
  uint32_t to_buffer_, from_buffer_, current_ = 0;
  int64_t in_planes_;
  char* pending_ = nullptr;
  int pending_lines_ = 0;
  uint64_t policy_ = sm90::kEvictNormal;
};

}  // namespace cudakern::trimul
