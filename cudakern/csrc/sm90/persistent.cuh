// The Hopper skeleton: D = Epilogue(A * B^T), persistent and warp-specialised.
//
// A block stays on its SM and computes one tile after another. In warpgroup 0, one thread of each
// producer warp issues the TMA loads that fill a ring of stages. One or two consumer warpgroups
// multiply each stage by wgmma into registers, and then run the epilogue while the producers load
// the next tile.
//
//   | the loader's S stages | the epilogue's storage | full[S] empty[S] turn[2] converted[S] |
//
//   full[s]       TMA has written stage s. Counts bytes, with those that other blocks multicast.
//   empty[s]      every consumer warp in the cluster's layer has read its stage s. All of them
//                 count, because this block's next multicast overwrites their copies too.
//   turn[c]       ping-pong only: consumer c may start a tile.
//   converted[s]  the other three warps of warpgroup 0 have rewritten stage s in place, if the
//                 loader asks for that.
//
// A cluster of several layers divides one tile's K among them: see cluster_sum.cuh.
//
// A variant is a struct that names a Tiling and three policies: the Loader (what a stage holds, and
// the wgmmas that read it), the Scheduler (which tile is next) and the Epilogue (how the
// accumulator is finished and stored). An epilogue may name a StoreWarp: one otherwise idle warp of
// warpgroup 0 for each consumer, which copies the epilogue's results and inputs between shared and
// global memory.
#pragma once

#include "core/overlap.cuh"
#include "core/shared_memory.cuh"
#include "cute/arch/cluster_sm90.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/arch/reg_reconfig.h"
#include "sm90/cluster_sum.cuh"
#include "sm90/tiling.cuh"

namespace cudakern::sm90 {

/// A stage that a producer may now fill, and the barrier that counts its bytes.
struct AcquiredStage {
  int stage;
  uint64_t* full;
};

/// An index into a ring of stages or buffers, and the phase to wait for on their barriers.
template <class Count>
struct PipelineState {
  Count count;  // an int, or a compile-time constant
  uint32_t phase = 0;
  uint32_t index = 0;

  CUTLASS_DEVICE void operator++() {
    if (++index == uint32_t(count)) index = 0, phase ^= 1;
  }

  CUTLASS_DEVICE void advance(uint32_t steps) {
    phase ^= (index + steps) / uint32_t(count) % 2;
    index = (index + steps) % uint32_t(count);
  }
};

template <class Variant>
struct Skeleton {
  using Tiling = typename Variant::Tiling;
  using Loader = typename Variant::Loader;
  using Scheduler = typename Variant::Scheduler;
  using Epilogue = typename Variant::Epilogue;
  using Params =
      KernelParams<typename Loader::Params, typename Scheduler::Params, typename Epilogue::Params>;
  using StoreWarp = typename Epilogue::StoreWarp;
  using PipelineState = sm90::PipelineState<decltype(Loader::stage_count({}))>;
  static constexpr bool kHasStoreWarps = !std::is_void_v<StoreWarp>;
  static_assert(!kHasStoreWarps || Loader::kProducers == 2, "warpgroup 0 has four warps");
  // Three warpgroups start with 168 registers a thread, too few for a large accumulator. Warpgroup
  // 0 keeps this many.
  static constexpr int kProducerRegisters = [] {
    if constexpr (kHasStoreWarps) return StoreWarp::kRegisters;
    return 40;
  }();
  static constexpr bool kMayConvert = Loader::kMayConvert;
  static constexpr int kConverterWarps = 3;
  static_assert(!kMayConvert || Loader::kProducers + kConverterWarps == 4,
                "warpgroup 0 has four warps");
  static constexpr bool kPingpong = Tiling::kSchedule == Schedule::pingpong;

  struct SharedStorage {
    typename Loader::Stages stages;
    typename Epilogue::Storage epilogue;
    cutlass::arch::ClusterTransactionBarrier full[Tiling::kStages];
    cutlass::arch::ClusterBarrier empty[Tiling::kStages];
    cutlass::arch::ClusterBarrier turn[2];
    cutlass::arch::ClusterBarrier converted[kMayConvert ? Tiling::kStages : 1];
    ClusterSum<Tiling> cluster_sum;
  };
  static_assert(!Tiling::kHasLayers ||
                    ClusterSum<Tiling>::kBytes <= sizeof(typename Loader::Stages),
                "a cluster's layers exchange their accumulators in the stages");

  static CUTLASS_DEVICE void run(const Params& params, SharedStorage& shared) {
    int warp = cutlass::canonical_warp_idx_sync();
    if (warp == 0 && cute::elect_one_sync()) {
      Loader::prefetch(params.loader);
      Epilogue::prefetch(params.epilogue);
    } else if (warp == 1) {
      init_barriers(shared, params.cluster);
    }
    if (params.cluster.size() > 1) {
      // Other blocks signal these barriers too. init_barriers() has fenced, so relaxed is enough.
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    } else {
      __syncthreads();
    }

    ClusterCoord cluster_coord = ClusterCoord::of_this_block(params.cluster);
    if (warp < 4) {
      if constexpr (Tiling::kConsumers == 2)
        cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if (int producer = (4 - warp) % 4; producer < Loader::kProducers) {
        if (cute::elect_one_sync()) produce(params, shared, cluster_coord, producer);
      } else if constexpr (kHasStoreWarps) {
        Scheduler scheduler(params.scheduler, params.cluster, cluster_coord);
        if (kPingpong) scheduler.keep_every_second(warp - 1);
        if (warp <= Tiling::kConsumers)
          StoreWarp(params.epilogue, shared.epilogue, scheduler, warp - 1).run();
      } else if constexpr (kMayConvert) {
        if (Loader::converts(params.loader)) convert(params, shared, cluster_coord);
      }
    } else {
      if constexpr (Tiling::kConsumers == 2)
        cutlass::arch::warpgroup_reg_alloc<(504 - kProducerRegisters) / 2>();
      consume(params, shared, cluster_coord, warp - 4);
    }
  }

 private:
  static CUTLASS_DEVICE void init_barriers(SharedStorage& shared, Cluster cluster) {
    static_assert(Tiling::kStages <= 32, "one lane sets up each stage");
    int lane = threadIdx.x % 32;
    if (lane < Tiling::kStages) {
      shared.full[lane].init(Loader::kProducers);
      shared.empty[lane].init(4 * Tiling::kConsumersPerTile * cluster.area());
      if constexpr (kMayConvert) shared.converted[lane].init(kConverterWarps);
    }
    if (lane < 2) shared.turn[lane].init(4);
    if (Tiling::kHasLayers && lane == 0) shared.cluster_sum.init(cluster);
    if constexpr (kHasStoreWarps) StoreWarp::init_barriers(shared.epilogue);
    cutlass::arch::fence_barrier_init();
  }

  static CUTLASS_DEVICE void produce(const Params& params, SharedStorage& shared,
                                     ClusterCoord cluster_coord, int producer) {
    Scheduler scheduler(params.scheduler, params.cluster, cluster_coord);
    // The producer starts in the opposite phase, in which a new barrier reads as already empty.
    PipelineState state{Loader::stage_count(params.loader), 1};

    for (; scheduler.has_work(); scheduler.advance()) {
      Work work = scheduler.work();
      Loader loader(params.loader, work, params.cluster, cluster_coord);
      wait_for_previous_kernel();  // here, so that the first tile's arithmetic overlaps that kernel
      if (scheduler.is_last()) admit_next_kernel();
      loader.load(producer, shared.stages, [&](int bytes) {
        int stage = state.index;
        shared.empty[stage].wait(state.phase);
        shared.full[stage].arrive_and_expect_tx(bytes);
        ++state;
        return AcquiredStage{stage, reinterpret_cast<uint64_t*>(&shared.full[stage])};
      });
    }

    // A block may not exit while others can still signal its barriers.
    if (params.cluster.area() > 1) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < state.count; ++i, ++state) {
        shared.empty[state.index].wait(state.phase);
      }
    }
  }

  static CUTLASS_DEVICE void convert(const Params& params, SharedStorage& shared,
                                     ClusterCoord cluster_coord) {
    Scheduler scheduler(params.scheduler, params.cluster, cluster_coord);
    PipelineState state{Loader::stage_count(params.loader)};
    for (; scheduler.has_work(); scheduler.advance()) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int left = scheduler.work().k_tiles; left > 0; --left, ++state) {
        shared.full[state.index].wait(state.phase);
        Loader::template convert<32 * kConverterWarps>(shared.stages, state.index,
                                                       threadIdx.x - 32);
        __syncwarp();
        if (threadIdx.x % 32 == 0) shared.converted[state.index].arrive();
      }
    }
  }

  static CUTLASS_DEVICE void consume(const Params& params, SharedStorage& shared,
                                     ClusterCoord cluster_coord, int warp) {
    int consumer = warp / 4;
    Scheduler scheduler(params.scheduler, params.cluster, cluster_coord);
    Epilogue epilogue(params.epilogue, shared.epilogue, warp);
    PipelineState state{Loader::stage_count(params.loader)};
    typename Tiling::Accumulator accumulator;
    auto wait_for_stage = [&] {
      shared.full[state.index].wait(state.phase);
      if constexpr (kMayConvert) {
        if (Loader::converts(params.loader)) shared.converted[state.index].wait(state.phase);
      }
    };
    wait_for_previous_kernel();

    for (int tile = 0; scheduler.has_work(); scheduler.advance(), ++tile) {
      Work work = scheduler.work();
      if (kPingpong && tile % 2 != consumer) {
        state.advance(work.k_tiles);
        continue;
      }
      auto fetched = epilogue.fetch(work);
      // Without this wait, a consumer could get two phases ahead and mistake an earlier phase of
      // `full` for its own.
      if (kPingpong && tile > 0) shared.turn[consumer].wait((tile - 1) / 2 % 2);

      Loader::with_mainloop(params.loader, shared.stages, consumer, [&](auto rounds, auto issue) {
        mainloop(rounds, issue, wait_for_stage, shared, params.cluster, consumer, work.k_tiles,
                 state, accumulator);
      });
      if constexpr (Tiling::kHasLayers) {
        if (__builtin_expect(params.cluster.k > 1, false) &&
            !shared.cluster_sum.add(params.cluster, warp, &shared.stages, accumulator))
          break;  // another layer stores this warp's rows
      }
      epilogue.store(work, accumulator, fetched);
    }
    epilogue.finish();
  }

  /// One tile's mainloop. A stage is multiplied in `rounds` batches of wgmmas, and one batch is
  /// still in flight when the next is issued.
  template <class Issue, class Wait>
  static CUTLASS_DEVICE void mainloop(int rounds, Issue issue, Wait wait_for_stage,
                                      SharedStorage& shared, Cluster cluster, int consumer,
                                      int k_tiles, PipelineState& state,
                                      typename Tiling::Accumulator& accumulator) {
    using namespace cute;
    int lane = threadIdx.x % 32, previous = 0;
    // Lane r signals block r of the layer.
    int signalled = lane + (Tiling::kHasLayers ? ClusterCoord::first_of_layer(cluster) : 0);
    bool signals = lane < cluster.area();
    int k = 0;
    warpgroup_fence_operand(accumulator);
    // The loops always run at least once. If a path could skip them, ptxas would serialise the
    // wgmmas.
    CUTLASS_PRAGMA_NO_UNROLL
    do {
      int stage = state.index, round = 0;
      wait_for_stage();
      CUTLASS_PRAGMA_NO_UNROLL
      do {
        warpgroup_arrive();
        issue(stage, round, (k | round) == 0, accumulator);
        warpgroup_commit_batch();
        warpgroup_wait<1>();
        shared.empty[previous].arrive(signalled, signals && k > 0 && round == 0);
      } while (++round < rounds);
      previous = stage;
      ++state;
    } while (++k < k_tiles);
    if (kPingpong && lane == 0) shared.turn[1 - consumer].arrive();
    warpgroup_wait<0>();
    warpgroup_fence_operand(accumulator);
    shared.empty[previous].arrive(signalled, signals);
  }
};

template <class Variant>
__global__ void __launch_bounds__(Variant::Tiling::kThreads, 1)
    persistent_kernel(const __grid_constant__ typename Skeleton<Variant>::Params params) {
  Skeleton<Variant>::run(params, shared_memory<typename Skeleton<Variant>::SharedStorage>());
}

}  // namespace cudakern::sm90
