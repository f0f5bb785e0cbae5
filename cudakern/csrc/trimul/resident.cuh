// The skeleton of project and emit: a block keeps some steps of a panel in shared memory for its
// whole life, and each of its warpgroups works through tiles of pixels on its own.
//
// There is no producer and no pipeline. The warpgroups drift apart, so that one loads while another
// multiplies and a third applies its gates. Weights that outgrow shared memory are divided among
// neighbouring blocks, which then read the same pixels at about the same time, all but one from L2.
#pragma once

#include "cute/arch/cluster_sm90.hpp"
#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "trimul/fragment.cuh"
#include "trimul/params.hpp"

namespace cudakern::trimul {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

/// Steps first .. first + count - 1 of a panel.
struct Share {
  int first, count;
};

/// A warpgroup's tiles. Neighbouring tiles go to different blocks, so a small grid fills the GPU.
struct Walk {
  const Sharing& sharing;
  int warpgroup, warp;  // `warp` counts within the warpgroup
  int part, tile, stride;

  CUTLASS_DEVICE Walk(const Sharing& of, int warpgroups)
      : sharing(of), stride(warpgroups * of.workers) {
    int index = cutlass::canonical_warp_idx_sync(), worker;
    warpgroup = index / 4, warp = index % 4;
    of.parts(worker, part, blockIdx.x);
    tile = warpgroup * of.workers + worker;
  }

  /// This block's steps in one turn.
  CUTLASS_DEVICE Share share(int steps, int turn) const {
    int first = sharing.parts.div(part * steps + turn);
    return {first, sharing.parts.div((part + 1) * steps + turn) - first};
  }

  /// Its steps in all turns.
  CUTLASS_DEVICE Share share(int steps) const {
    Share earliest = share(steps, 0), latest = share(steps, sharing.turns - 1);
    return {earliest.first, latest.first + latest.count - earliest.first};
  }

  CUTLASS_DEVICE int next() const { return tile + stride; }
  CUTLASS_DEVICE bool has(int which) const { return which < sharing.grid.tiles; }
  CUTLASS_DEVICE Place place(int which) const { return {sharing.grid, which, warp}; }

  /// One thread of the warpgroup issues its bulk copies.
  CUTLASS_DEVICE bool is_leader() const { return warp == 0 && cute::elect_one_sync(); }
  CUTLASS_DEVICE void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroupThreads) : "memory");
  }
};

/// A share of a panel in shared memory. Steps are counted from the share's first.
template <class Math>
class Resident {
  using Element = typename Math::Element;
  static constexpr auto kMajor = cute::GMMA::Major::K;
  using Shape = cute::Shape<cute::_64, cute::Int<kStepColumns>, cute::Int<kSlabChannels>>;
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::rs_op_selector<Element, Element, float, Shape, kMajor, kMajor>()));
  // (Column, Channel, Slab), for as many slabs as shared memory could hold.
  using Layout = decltype(cute::tile_to_shape(
      cute::GMMA::Layout_K_SW128_Atom<Element>{},
      cute::Shape<cute::Int<kStepColumns>, cute::Int<kSlabChannels>, cute::_32>{}));

 public:
  const Share share;

  /// Takes room for matrices upwards from `low`, and for constants downwards from `high`.
  CUTLASS_DEVICE Resident(const Panel& panel, Share of, char*& low, char*& high)
      : share(of), panel_(panel), matrices_(low) {
    low += of.count * panel.step_bytes;
    constants_ = high -= of.count * kConstantBytes;
  }

  /// Loads `count` steps. One thread calls this, and it is one arrival at `loaded`.
  CUTLASS_DEVICE void load(int step, int count, Barrier& loaded) const {
    loaded.arrive_and_expect_tx(count * (panel_.step_bytes + kConstantBytes));
    auto copy = [&](const Address& from, char* to, int bytes) {
      cute::SM90_BULK_COPY_G2S::copy(from.data + int64_t{share.first + step} * bytes,
                                     reinterpret_cast<uint64_t*>(&loaded), to + step * bytes,
                                     count * bytes);
    };
    copy(panel_.matrices, matrices_, panel_.step_bytes);
    copy(panel_.constants, constants_, kConstantBytes);
  }

  /// The number of a step's first slab.
  CUTLASS_DEVICE int slab_of(int step) const { return step * (panel_.step_bytes / kSlabBytes); }

  /// Starts the sum of kCount slabs' products, and with kIsBiased of the step's bias.
  /// `operands(i)` gives product i's pairs, and its slab within the panel.
  template <int kCount, bool kIsBiased, class Operands>
  CUTLASS_DEVICE void start(int step, Fragment& sums, Operands operands) const {
    using namespace cute;
    Mma mma;
    auto slice = mma.get_slice(0);
    auto slabs = make_tensor(make_smem_ptr(reinterpret_cast<Element*>(matrices_)), Layout{});
    auto b = slice.make_fragment_B(slice.partition_B(slabs));  // (Mma, 1, 4, Slab)
    auto c = make_tensor(make_rmem_ptr(sums.data()), Int<2 * kPairs>{});
    auto pairs_at = [](uint32_t* first) {
      return make_tensor(make_rmem_ptr<Element>(first), _8{});
    };
    uint32_t one = round_pair<Element>(1, 1), ones[] = {one, one, one, one};

    // Whatever computes the operands must come before the first wgmma, or ptxas serialises them.
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount * kPairs; ++i) {
      warpgroup_fence_operand(get<0>(operands(i / kPairs))[i % kPairs]);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; kIsBiased && i < 4; ++i) warpgroup_fence_operand(ones[i]);
    warpgroup_fence_operand(c);
    warpgroup_arrive();
    mma.accumulate_ = GMMA::ScaleOut::Zero;
    if constexpr (kIsBiased) {
      mma.call(pairs_at(ones), make_tensor(bias_of(step), cute::Layout<_1, _0>{}), c);
      mma.accumulate_ = GMMA::ScaleOut::One;
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      auto operand = operands(i / 4);
      mma.call(pairs_at(get<0>(operand) + i % 4 * 4), b(_, 0, i % 4, get<1>(operand)), c);
      mma.accumulate_ = GMMA::ScaleOut::One;
    }
    warpgroup_commit_batch();
  }

  static CUTLASS_DEVICE void wait(Fragment& sums) {
    cute::warpgroup_wait<0>();
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  }

  /// Undoes the stretch of each column's weights.
  CUTLASS_DEVICE void scale(int step, Fragment& sums) const {
    auto* scales = reinterpret_cast<const float2*>(constants_ + step * kConstantBytes + kBiasBytes);
    for_each_pair(sums, [&](int pair, float2 sum) {
      float2 scale = scales[position_of(pair) / 2];
      return float2{sum.x * scale.x, sum.y * scale.y};
    });
  }

 private:
  /// Unswizzled, and with no stride between the two halves of K, which is why the bias is halved.
  CUTLASS_DEVICE cute::GMMA::DescriptorIterator bias_of(int step) const {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.stride_byte_offset_ = 8;  // from 8 columns to the next, in 16 bytes
    descriptor.reg32_[0] =
        (cute::cast_smem_ptr_to_uint(constants_) >> 4 & 0x3fff) + step * (kConstantBytes >> 4);
    return {descriptor};
  }

  const Panel& panel_;
  char *matrices_, *constants_;
};

/// __syncthreads(). Each warp first reads another line of the parameters, which the block would
/// otherwise miss one after the other.
template <class Params>
CUTLASS_DEVICE void sync_and_fetch(const Params& params) {
  int word = min(threadIdx.x / 32 * 16, unsigned{sizeof(Params) / 4 - 1});
  __syncthreads_or(reinterpret_cast<const int*>(&params)[word]);
}

template <class Shared>
CUTLASS_DEVICE Shared& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  // As in sm90/persistent.cuh, the shuffle keeps the address in a register.
  uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(bytes), 0);
  return *static_cast<Shared*>(__cvta_shared_to_generic(address));
}

}  // namespace cudakern::trimul
