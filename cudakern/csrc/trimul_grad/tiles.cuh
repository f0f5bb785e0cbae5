// Tiles of bf16 in shared memory, and wgmma on them.
//
// A tile has 64 rows, in slabs of 64 channels, swizzled as a panel's step is. wgmma can read it
// with either the channels or the rows as K. So one copy of the weights serves the forward and the
// backward GEMMs, and one copy of a gradient serves both the input's gradient and the weights'.
#pragma once

#include "pairwise/sm90.cuh"
#include "trimul/params.hpp"

namespace cudakern::trimul_grad {

using namespace trimul;

constexpr int kDepth = 16;  // one wgmma's K
constexpr int kLineBytes = kSlabChannels * 2;

/// One wgmma's operand.
template <cute::GMMA::Major kMajor>
struct Operand {
  cute::GmmaDescriptor descriptor;

  CUTLASS_DEVICE Operand(uint32_t address, int leading_bytes) {
    descriptor.bitfield.leading_byte_offset_ = leading_bytes / 16;
    descriptor.bitfield.stride_byte_offset_ = 8 * kLineBytes / 16;
    descriptor.bitfield.layout_type_ = uint8_t(cute::GMMA::LayoutType::B128);
    descriptor.reg32_[0] += address / 16;
  }

  CUTLASS_DEVICE auto tensor() const {
    using namespace cute;
    return make_tensor(GMMA::DescriptorIterator{descriptor}, Layout<_1, _0>{});
  }
};

/// A tile, or several that follow each other and continue its rows.
template <int kWidth>
struct Tile {
  static constexpr int kBytes = kWidth / kSlabChannels * kSlabBytes;

  uint32_t address;

  CUTLASS_DEVICE explicit Tile(const char* at)
      : address(cute::cast_smem_ptr_to_uint(at) & 0x3ffff) {}

  /// The k-th 16 channels of 64 rows.
  CUTLASS_DEVICE auto k_major(int k, int tile = 0) const {
    uint32_t first = address + tile * kBytes + k / 4 * kSlabBytes + k % 4 * kDepth * 2;
    return Operand<cute::GMMA::Major::K>(first, 16);
  }

  /// The k-th 16 rows, from a slab on.
  CUTLASS_DEVICE auto mn_major(int k, int slab = 0) const {
    uint32_t first = address + k / 4 * kBytes + slab * kSlabBytes + k % 4 * kDepth * kLineBytes;
    return Operand<cute::GMMA::Major::MN>(first, kSlabBytes);
  }
};

/// Loads and stores a thread's packed vec2s in a tile, four at a time: 16 channels of its warp's
/// rows.
class SharedFragment {
 public:
  CUTLASS_DEVICE explicit SharedFragment(const char* tile) {
    unsigned thread = thread_index(), row = thread / 32 % 4 * kWarpPairs + thread % 16;
    first_ =
        cute::cast_smem_ptr_to_uint(tile) + row * kLineBytes + (thread / 16 % 2 ^ row % 8) * 16;
  }

  CUTLASS_DEVICE void load(int vec2, uint32_t* to) const {
    cute::SM75_U32x4_LDSM_N::copy(line(vec2, 0), to[0], to[1], to[2], to[3]);
  }

  /// `skipped` is the offset in bytes of a later tile.
  CUTLASS_DEVICE void store(int vec2, const uint32_t* from, int skipped = 0) const {
    cute::SM90_U32x4_STSM_N::copy(from[0], from[1], from[2], from[3], line(vec2, skipped));
  }

 private:
  CUTLASS_DEVICE cute::uint128_t& line(int vec2, int skipped) const {
    uint32_t at;  // recomputed each time, to save a register
    asm volatile("xor.b32 %0, %1, %2;" : "=r"(at) : "r"(first_), "r"(vec2 % kVec2s * 8));
    at += vec2 / kVec2s * kSlabBytes + skipped;
    return *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(at));
  }

  uint32_t first_;
};

/// A warpgroup's accumulator of 64 rows by kColumns.
template <int kColumns>
struct Accumulator : cute::array<float, kColumns / 2> {
  /// Before the first wgmma of a batch, and after the wait for its last.
  CUTLASS_DEVICE void fence() {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) cute::warpgroup_fence_operand((*this)[i]);
  }

  template <cute::GMMA::Major kA, cute::GMMA::Major kB>
  CUTLASS_DEVICE void add(Operand<kA> a, Operand<kB> b) {
    using namespace cute;
    using Instruction = Shape<_64, Int<kColumns>, Int<kDepth>>;
    MMA_Atom<decltype(GMMA::ss_op_selector<bf16, bf16, float, Instruction, kA, kB>())> mma;
    auto accumulator = make_tensor(make_rmem_ptr(this->data()), Int<kColumns / 2>{});
    mma.call(a.tensor(), b.tensor(), accumulator);
  }
};

/// Runs the wgmmas that `issue` adds to `accumulator`, calls `overlapped`, and then waits for them.
template <class Issue, class Overlapped, class... Each>
CUTLASS_DEVICE void multiply(Issue issue, Overlapped overlapped, Each&... accumulator) {
  (accumulator.fence(), ...);
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
  overlapped();
  cute::warpgroup_wait<0>();
  (accumulator.fence(), ...);
}

}  // namespace cudakern::trimul_grad
