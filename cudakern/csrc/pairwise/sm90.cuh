// The stages' copies and MMAs on Hopper: wgmma, stmatrix, and bulk copies that signal mbarriers.
// pairwise/sm80.cuh has the same members.
#pragma once

#include "core/overlap.cuh"
#include "cute/arch/cluster_sm90.hpp"
#include "cute/arch/copy_sm90.hpp"
#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "pairwise/resident.cuh"

namespace cudakern::pairwise {

struct Sm90 {
  static constexpr bool kIsPortable = false;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  static CUTLASS_DEVICE void initialise(Barrier& barrier, int arrivals) { barrier.init(arrivals); }
  static CUTLASS_DEVICE void fence_barrier_init() { cutlass::arch::fence_barrier_init(); }

  // One thread says how many bytes a barrier waits for, and starts their copies. On sm_80 the whole
  // block copies, and waits for all but the last kPending groups that it has committed.
  static CUTLASS_DEVICE void expect(Barrier& barrier, int bytes) {
    barrier.arrive_and_expect_tx(bytes);
  }

  static CUTLASS_DEVICE void copy(const char* from, char* to, int bytes, Barrier& barrier) {
    cute::SM90_BULK_COPY_G2S::copy(from, reinterpret_cast<uint64_t*>(&barrier), to, bytes);
  }

  static CUTLASS_DEVICE void commit_copies() {}

  template <int kPending>
  static CUTLASS_DEVICE void wait_for_copies() {}

  /// Loads a first stage's weights, with a barrier for each step, so that the first tile can
  /// start as soon as the first step has arrived.
  ///
  /// The previous kernel lets this one launch only after its own wait, and writes neither these
  /// pairs of x nor the mask. So only one thread waits for the weights to be packed.
  template <class Weights>
  static CUTLASS_DEVICE void load_steps(const Weights& weights, Barrier* loaded,
                                        const WarpgroupScheduler& scheduler, int last_warpgroup,
                                        bool launches_next) {
    if (scheduler.warpgroup != last_warpgroup || !is_leader(scheduler)) return;
    wait_for_previous_kernel();
    if (launches_next) admit_next_kernel();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < weights.range.count; ++i) load(weights, i, 1, loaded[i]);
  }

  /// Loads a last stage's weights, as one arrival. The previous kernel lets this one launch
  /// only after its own wait, so the weights are already packed.
  template <class Weights>
  static CUTLASS_DEVICE void load_all(const Weights& weights, Barrier& loaded) {
    if (threadIdx.x == 0) load(weights, 0, weights.range.count, loaded);
  }

  static CUTLASS_DEVICE void wait_for_weights(Barrier& loaded) { loaded.wait(0); }

  static CUTLASS_DEVICE void prepare_tiles(const CUtensorMap& map) {
    if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&map);
  }

  /// Starts loading a tile of planes, with zeros for the channels from their width up to kChannels.
  template <int kChannels>
  static CUTLASS_DEVICE void request_tile(const CUtensorMap& map, const PairTensor& planes,
                                          const WarpgroupScheduler& scheduler, int which,
                                          char* tile, Barrier& full) {
    if (!is_leader(scheduler)) return;
    PairCoord coord = scheduler.coord(which);
    full.arrive_and_expect_tx(kChannels * kTilePairs * 2);
    cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), planes.policy, tile,
                                 coord.pair, 0, coord.item, 0);
  }

  static CUTLASS_DEVICE void wait_for_tile(const WarpgroupScheduler&, Barrier& full, int phase) {
    full.wait(phase);
  }

  /// See ResidentWeights::start().
  template <class Element, int kCount, class Operands>
  static CUTLASS_DEVICE void start(char* matrices, Fragment& accumulator, Operands operands) {
    using namespace cute;
    constexpr auto kMajor = GMMA::Major::K;
    using Tile = Shape<_64, Int<kStepColumns>, Int<kSlabChannels>>;
    // (Column, Channel, Slab), for as many slabs as shared memory could hold.
    using Matrices = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{},
                                            Shape<Int<kStepColumns>, Int<kSlabChannels>, _32>{}));
    decltype(make_tiled_mma(
        GMMA::rs_op_selector<Element, Element, float, Tile, kMajor, kMajor>())) mma;
    auto slice = mma.get_slice(0);
    auto slabs = make_tensor(make_smem_ptr(reinterpret_cast<Element*>(matrices)), Matrices{});
    auto b = slice.make_fragment_B(slice.partition_B(slabs));  // (Mma, 1, 4, Slab)
    auto c = make_tensor(make_rmem_ptr(accumulator.data()), Int<2 * kVec2s>{});
    auto operand_at = [](uint32_t* first) {
      return make_tensor(make_rmem_ptr<Element>(first), _8{});
    };

    // Whatever computes the operands must come before the first wgmma, or ptxas serialises them.
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount * kVec2s; ++i) {
      warpgroup_fence_operand(get<0>(operands(i / kVec2s))[i % kVec2s]);
    }
    warpgroup_fence_operand(c);
    warpgroup_arrive();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      auto operand = operands(i / 4);
      mma.call(operand_at(get<0>(operand) + i % 4 * 4), b(_, 0, i % 4, get<1>(operand)), c);
    }
    warpgroup_commit_batch();
  }

  static CUTLASS_DEVICE void wait(Fragment& accumulator) {
    cute::warpgroup_wait<0>();
    pin(accumulator);
  }

  /// Keeps the compiler from moving the accumulator's uses across this point.
  static CUTLASS_DEVICE void pin(Fragment& accumulator) {
    CUTLASS_PRAGMA_UNROLL
    for (float& sum : accumulator) cute::warpgroup_fence_operand(sum);
  }

  /// This lane's address for store_transposed(), in a tile of planes.
  static CUTLASS_DEVICE int storing_offset() { return transposing_offset(); }

  /// Stores four packed vec2s, which are 16 channels of a warp's pairs.
  static CUTLASS_DEVICE void store_transposed(uint32_t address, const uint32_t* packed) {
    auto* to = static_cast<cute::uint128_t*>(__cvta_shared_to_generic(address));
    cute::SM90_U16x8_STSM_T::copy(packed[0], packed[1], packed[2], packed[3], *to);
  }

 private:
  /// One thread of the warpgroup issues its bulk copies.
  static CUTLASS_DEVICE bool is_leader(const WarpgroupScheduler& scheduler) {
    return scheduler.warp == 0 && cute::elect_one_sync();
  }

  template <class Weights>
  static CUTLASS_DEVICE void load(const Weights& weights, int step, int count, Barrier& loaded) {
    expect(loaded, weights.bytes(step, count));
    weights.for_each_copy(
        step, count, [&](const char* from, char* to, int bytes) { copy(from, to, bytes, loaded); });
  }
};

}  // namespace cudakern::pairwise
