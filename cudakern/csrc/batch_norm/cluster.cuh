// The kernels of batch_norm_cluster, which run a pass in one launch. They are for tensors so small
// that three launches would take most of the time.
//
// A cluster owns a few channels, and all their places. Its blocks make the first sweep, and send
// their totals to each other's shared memory. Each thread then goes over the same places again,
// which it finds in L1 or L2. Between the sweeps, thread i works for the block's channel i.
#pragma once

#include "batch_norm/backward.cuh"
#include "batch_norm/cluster.hpp"
#include "batch_norm/forward.cuh"
#include "core/shared_memory.cuh"
#include "cute/arch/cluster_sm90.hpp"
#include "cutlass/arch/barrier.h"

namespace cudakern::batch_norm {

/// Adds up each channel's values over a cluster, through distributed shared memory. The values go
/// by st.async, since a cluster's barrier would wait for all earlier stores and then empty L1.
template <class Value, class Element, int kWidth>
class ClusterReduction {
 public:
  struct SharedStorage {
    Passed<Value, kWidth, kMaxThreads> passed;
    Value own[kMaxClusterLanes * kWidth], received[kMaxClusterBlocks][kMaxClusterLanes * kWidth];
    cutlass::arch::ClusterTransactionBarrier has_received;
  };

  /// The whole cluster makes one, before it waits for the previous kernel.
  __device__ ClusterReduction(const Sweep& sweep, const SweepThread<Element, kWidth>& thread)
      : sweep_(sweep), thread_(thread) {
    if (sweep.parts == 1) return;
    SharedStorage& shared = shared_memory<SharedStorage>();
    if (threadIdx.x == 0) {
      shared.has_received.init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  /// A thread with no channel of its own gets a valid one, so that its loads are in bounds.
  __device__ int channel() const {
    return min(thread_.block_channel() + int(threadIdx.x), sweep_.channels - 1);
  }

  /// True in one thread for each channel.
  __device__ bool is_writer() const { return has_channel() && thread_.part() == 0; }

  /// Every block adds in the same order, so all get the same bits. Only a thread with a channel
  /// gets a total. It waits for the others' stores, so the block outlives them.
  __device__ __forceinline__ Value total(Value (&own)[kWidth]) const {
    SharedStorage& shared = shared_memory<SharedStorage>();
    thread_.add_up(own, shared.passed, shared.own);
    __syncthreads();
    // st.async is illegal in a launch without clusters.
    if (sweep_.parts == 1) return has_channel() ? shared.own[threadIdx.x] : Value{};
    int values = sweep_.parts * channels();
    if (threadIdx.x == 0) shared.has_received.arrive_and_expect_tx(values * sizeof(Value));
    for (int i = threadIdx.x; i < values; i += blockDim.x) {
      int rank = i / channels(), channel = i % channels();
      send(shared.own[channel], &shared.received[thread_.part()][channel], &shared.has_received,
           rank);
    }
    if (!has_channel()) return {};
    shared.has_received.wait(0);
    return add_terms<kMaxClusterBlocks>([&](int rank) {
      return rank < sweep_.parts ? shared.received[rank][threadIdx.x] : Value{};
    });
  }

 private:
  __device__ int channels() const {
    return min(sweep_.block_channels(), sweep_.channels - thread_.block_channel());
  }
  __device__ bool has_channel() const { return threadIdx.x < channels(); }

  /// `to` and `barrier` are the addresses in this block of those in block `rank`.
  static __device__ __forceinline__ void send(const Value& value, void* to, void* barrier,
                                              int rank) {
    auto remote = [&](void* local) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
    };
#pragma unroll
    for (int i = 0; i < sizeof(Value); i += 8) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
              remote(to) + i),
          "l"(reinterpret_cast<const uint64_t*>(&value)[i / 8]), "r"(remote(barrier))
          : "memory");
    }
  }

  const Sweep& sweep_;
  const SweepThread<Element, kWidth>& thread_;
};

template <class Value, class Element, int kWidth>
constexpr int kSharedBytes =
    sizeof(typename ClusterReduction<Value, Element, kWidth>::SharedStorage);

struct ClusterForwardParams {
  NormaliseParams norm;
  Statistics statistics;
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kMaxThreads, 1)
    cluster_forward_kernel(const __grid_constant__ ClusterForwardParams p) {
  using Sum = Real<Element>;
  SweepThread<Element, kWidth> thread(p.norm.sweep);
  thread.prefetch_vectors(p.norm.vectors);
  thread.prefetch(p.norm.x);
  ClusterReduction<Moments<Sum>, Element, kWidth> reduction(p.norm.sweep, thread);
  wait_for_previous_kernel();
  admit_next_kernel();
  const Vectors& vectors = p.norm.vectors;
  Sum weight = read<Sum>(vectors.weight, reduction.channel(), 1),
      bias = read<Sum>(vectors.bias, reduction.channel(), 0);
  auto running = p.statistics.running<Sum>(reduction.channel());

  Moments<Sum> own[kWidth];
  gather(thread, p.norm.x, own);
  thread.prefetch(p.norm.residual);
  Moments<Sum> total = reduction.total(own);
  if (reduction.is_writer()) p.statistics.record(reduction.channel(), total, running);
  normalise(p.norm, thread, [&](int) {
    Sum variance = total.squares / Sum(p.statistics.count);
    return ChannelNorm<Sum>::from(total.mean, variance + Sum(vectors.eps), weight, bias);
  });
}

struct ClusterBackwardParams {
  SweepParams first, second;  // the second has no x_grad if it is not needed
  VectorGradients gradients;
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kMaxThreads, 1)
    cluster_backward_kernel(const __grid_constant__ ClusterBackwardParams p) {
  using Sum = Real<Element>;
  SweepThread<Element, kWidth> thread(p.first.sweep);
  thread.prefetch_vectors(p.first.vectors);
  thread.prefetch(p.first.grad, p.first.x, p.first.residual);
  ClusterReduction<Sums<Sum>, Element, kWidth> reduction(p.first.sweep, thread);
  wait_for_previous_kernel();
  admit_next_kernel();
  auto channel_norm = [&](int channel) { return ChannelNorm<Sum>::of(p.first.vectors, channel); };

  Sums<Sum> own[kWidth] = {};
  sum(p.first, thread, channel_norm, own);
  ChannelNorm<Sum> kept =
      channel_norm(reduction.channel());  // read again, since the sweep has no registers to spare
  Sums<Sum> total = reduction.total(own).standardised(kept.inverse_deviation);
  if (reduction.is_writer()) p.gradients.record(reduction.channel(), total);
  if (p.second.x_grad.data) {
    correct(p.second, thread,
            [&](int) { return Correction<Sum>::of(kept, total, p.second.count); });
  }
}

inline Launches plan_clusters(const Norm& n, const Sweep& sweep) {
  const Entry* entries = with_access(n.dtype, sweep, [](auto element, auto width) {
    using Element = decltype(element);
    static const Entry both[] = {Entry(cluster_forward_kernel<Element, width>,
                                       kSharedBytes<Moments<Real<Element>>, Element, width>),
                                 Entry(cluster_backward_kernel<Element, width>,
                                       kSharedBytes<Sums<Real<Element>>, Element, width>)};
    return both;
  });
  if (!n.is_backward) {
    return {0, [=](const Call& call) {
              ClusterForwardParams params{NormaliseParams::of(n, sweep, call, false),
                                          Statistics::of(n, call)};
              entries[0].launch(sweep.launch(), &params, call);
            }};
  }
  return {0, [=](const Call& call) {
            ClusterBackwardParams params{
                SweepParams::first(n, sweep, call),
                n.is_training ? SweepParams::second(n, sweep, call, false) : SweepParams{},
                VectorGradients::of(n, call)};
            entries[1].launch(sweep.launch(), &params, call);
          }};
}

inline const Kernel& cluster_kernel() {
  static const ClusterKernel kernel(plan_clusters);
  return kernel;
}

}  // namespace cudakern::batch_norm
