// Inverts a permutation that may repeat indices. Atomics gather each sample's takers in any order;
// each taker then finds its successor, so the gradient's sums have the same order on every run.
#include "pointwise/column.cuh"

namespace cudakern::pointwise {
namespace {

__device__ void order(const LinkParams& p, Takers unordered, int sample, int partner) {
  bool is_first = true;
  int next = -1;
  for (int other = unordered.first[partner]; other >= 0; other = unordered.next[other]) {
    is_first &= other >= sample;
    if (other > sample && (next < 0 || other < next)) next = other;
  }
  p.takers.next[sample] = next;
  if (is_first) p.takers.first[partner] = sample;
}

/// One block may run all three phases, with the unordered lists in shared memory. Several blocks
/// need a launch for each.
__global__ void __launch_bounds__(kLinkThreads) link_kernel(const __grid_constant__ LinkParams p) {
  __shared__ int lists[2][kMostLinkedInBlock];
  bool is_alone = p.first_phase < p.last_phase;
  Takers unordered = is_alone ? Takers{lists[0], lists[1]} : p.unordered;
  wait_for_previous_kernel();
  admit_next_kernel();
  for (int phase = p.first_phase; phase <= p.last_phase; ++phase) {
    for (int64_t index = int64_t{blockIdx.x} * kLinkThreads + threadIdx.x; index < p.samples;
         index += int64_t{gridDim.x} * kLinkThreads) {
      int sample = int(index), partner = partner_of(p.permutation, sample, p.samples);
      if (phase == 0) {
        p.takers.first[sample] = unordered.first[sample] = -1;
      } else if (partner >= 0 && phase == 1) {
        unordered.next[sample] = atomicExch(&unordered.first[partner], sample);
      } else if (partner >= 0) {
        order(p, unordered, sample, partner);
      }
    }
    __syncthreads();
  }
}

}  // namespace

const Entry& link_entry() {
  static const Entry entry(link_kernel);
  return entry;
}

}  // namespace cudakern::pointwise
