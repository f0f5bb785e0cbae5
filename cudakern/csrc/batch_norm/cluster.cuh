// The kernels of batch_norm_cluster, which run a pass in one launch. They are for tensors so small
// that three launches would take most of the time.
//
// A cluster owns a few channels, and all their places. Its blocks make the first sweep, leave their
// totals in shared memory, and read each other's there. Each thread then goes over the same places
// again, which it finds in L2. Between the sweeps, thread i works for the block's channel i.
#pragma once

#include <cooperative_groups.h>

#include "batch_norm/backward.cuh"
#include "batch_norm/cluster.hpp"
#include "batch_norm/forward.cuh"

namespace cudakern::batch_norm {

/// Adds up each channel's values over a cluster, through distributed shared memory.
template <class Element, int kWidth>
class ClusterReduction {
  using Cluster = cooperative_groups::cluster_group;

 public:
  __device__ ClusterReduction(const Sweep& sweep, const SweepThread<Element, kWidth>& thread)
      : sweep_(sweep), thread_(thread) {}

  /// A thread with no channel of its own gets a valid one, so that its loads are in bounds.
  __device__ int channel() const {
    return min(thread_.block_channel() + int(threadIdx.x), sweep_.channels - 1);
  }

  /// True in one thread for each channel.
  __device__ bool is_writer() const { return has_channel() && thread_.part() == 0; }

  /// Every block adds in the same order, so all get the same bits. Call wait_for_readers()
  /// afterwards.
  template <class Value>
  __device__ __forceinline__ Value total(Value (&own)[kWidth]) const {
    __shared__ Value part[kThreads];
    thread_.add_up(own, part);
    Cluster::sync();
    Value t[kMaxClusterBlocks] = {};
#pragma unroll
    for (int rank = 0; rank < kMaxClusterBlocks; ++rank) {
      if (has_channel() && rank < sweep_.parts)
        t[rank] = *Cluster::map_shared_rank(part + threadIdx.x, rank);
    }
    Value found = ((t[0] + t[1]) + (t[2] + t[3])) + ((t[4] + t[5]) + (t[6] + t[7]));
    Cluster::barrier_arrive();
    return found;
  }

  /// A block's shared memory must last until the others have read it.
  __device__ void wait_for_readers() const { Cluster::barrier_wait(); }

 private:
  __device__ bool has_channel() const {
    return threadIdx.x < min(sweep_.block_channels(), sweep_.channels - thread_.block_channel());
  }

  const Sweep& sweep_;
  const SweepThread<Element, kWidth>& thread_;
};

struct ClusterForwardParams {
  NormaliseParams norm;
  Statistics statistics;
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    cluster_forward_kernel(const __grid_constant__ ClusterForwardParams p) {
  using Sum = Real<Element>;
  SweepThread<Element, kWidth> thread(p.norm.sweep);
  ClusterReduction reduction(p.norm.sweep, thread);
  thread.prefetch_vectors(p.norm.vectors);
  thread.prefetch(p.norm.x);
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
  reduction.wait_for_readers();
}

struct ClusterBackwardParams {
  SweepParams first, second;  // the second has no x_grad if it is not needed
  VectorGradients gradients;
};

template <class Element, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    cluster_backward_kernel(const __grid_constant__ ClusterBackwardParams p) {
  using Sum = Real<Element>;
  SweepThread<Element, kWidth> thread(p.first.sweep);
  ClusterReduction reduction(p.first.sweep, thread);
  thread.prefetch_vectors(p.first.vectors);
  thread.prefetch(p.first.grad, p.first.x, p.first.residual);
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
  reduction.wait_for_readers();
}

inline Launches plan_clusters(const Norm& n, const Sweep& sweep) {
  const Entry* entries = with_access(n.dtype, sweep, [](auto element, auto width) {
    using Element = decltype(element);
    static const Entry both[] = {Entry(cluster_forward_kernel<Element, width>),
                                 Entry(cluster_backward_kernel<Element, width>)};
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
