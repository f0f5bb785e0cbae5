// What the two warpgroups of a side's kernel share.
//
// A block keeps the side's two projections in shared memory for its whole life. The warpgroups take
// its tiles of 64 pixels in turn, each at a desk of its own. They make the value and the gate
// again, find their gradients, and take those back through the projections and the norms.
//
// The weights' gradients fill half the registers: one warpgroup has the value's, and the other the
// gate's. So each collects from both desks, tile by tile, which fixes the order of the sums. It
// collects the other's tile just before its own gate, so the two are half a tile out of step, and
// one multiplies while the other waits for memory.
//
//   | weights: value, gate | desk | desk | biases | barriers |
//   desk:  | u | v | the value's gradient | the gate's | planes |
//
//   loaded    the weights and the biases are there
//   landed    a desk's tile of the planes has arrived
//   filled    its u, v and gradients are ready to be collected
//   drained   both warpgroups have collected them
#pragma once

#include "trimul_grad/held.hpp"
#include "trimul_grad/tiles.cuh"

namespace cudakern::trimul_grad {

constexpr int kWorkers = 2;
using Barrier = Sm90::Barrier;

template <int kWidth>
struct Desk {
  static constexpr int kBytes = Tile<kWidth>::kBytes;

  char u[kBytes];  // x, normalised
  char v[kBytes];  // t, normalised
  char grads[2][kBytes];
  char planes[kBytes];  // (channel, pixel); dt leaves from here too
};

template <int kWidth>
struct Office {
  alignas(1024) char weights[2][kWidth * kWidth * 2];
  Desk<kWidth> desks[kWorkers];
  float4 biases[2][kWidth / 2];  // of two columns, twice, as a thread's sums have them
  Barrier loaded, landed[kWorkers], filled[kWorkers], drained[kWorkers];

  CUTLASS_DEVICE void open() {
    loaded.init(kWorkers * kWarpgroupThreads);
    for (int i = 0; i < kWorkers; ++i) {
      landed[i].init(1), filled[i].init(1), drained[i].init(4 * kWorkers);
    }
    Sm90::publish_barriers();
  }

  /// Each warpgroup brings in one projection.
  CUTLASS_DEVICE void furnish(const Panel& panel, int half) {
    int thread = threadIdx.x % kWarpgroupThreads;
    if (thread == 0) {
      loaded.expect_transaction(sizeof(weights[half]));
      cute::SM90_BULK_COPY_G2S::copy(panel.matrices.data, reinterpret_cast<uint64_t*>(&loaded),
                                     weights[half], sizeof(weights[half]));
    }
    if (thread < kWidth) {
      const char* constants = panel.constants.data + thread / kStepColumns * kConstantBytes;
      uint4 terms = reinterpret_cast<const uint4*>(constants)[thread % kStepColumns];
      float2 large = widen_pair<bf16>(terms.x), small = widen_pair<bf16>(terms.y);
      float* to = &biases[half][thread / 2].x + thread % 2;
      to[0] = to[2] = 2 * (small.x + large.y + large.x);
    }
    asm volatile("" ::: "memory");  // CUTLASS's barriers do not order the compiler's own accesses
    loaded.arrive();
  }

  CUTLASS_DEVICE void await_furniture() {
    loaded.wait(0);
    asm volatile("" ::: "memory");
  }
};

}  // namespace cudakern::trimul_grad
