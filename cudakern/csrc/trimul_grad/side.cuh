// Puts a Hopper variant together. See desk.cuh.
#pragma once

#include "trimul_grad/worker.cuh"

namespace cudakern::trimul_grad {

template <int kWidth, bool kEmits, class Stored>
__global__ void __launch_bounds__(Held::kThreads, 1)
    side_kernel(const __grid_constant__ SideParams p) {
  static_assert(Held::kThreads == kWorkers * kWarpgroupThreads, "a worker is a warpgroup");
  auto& office = shared_memory<Office<kWidth>>();
  if (threadIdx.x == 0) {
    office.open();
    cute::prefetch_tma_descriptor(&p.planes_map);
  }
  sync_and_fetch(p);
  wait_for_previous_kernel();
  admit_next_kernel();
  Worker<kWidth, kEmits, Stored>(p, office, cutlass::canonical_warp_idx_sync()).run();
}

template <int kWidth, int kSharedBytes>
const Kernel& held_kernel() {
  static_assert(sizeof(Office<kWidth>) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernels");
  static const Entry project(side_kernel<kWidth, false, bf16>, kSharedBytes),
      wide_project(side_kernel<kWidth, false, f32>, kSharedBytes),
      emit(side_kernel<kWidth, true, bf16>, kSharedBytes),
      wide_emit(side_kernel<kWidth, true, f32>, kSharedBytes);
  static const Held::Entries entries = {{&project, &wide_project}, {&emit, &wide_emit}};
  static const Held kernel(kWidth, entries);
  return kernel;
}

}  // namespace cudakern::trimul_grad
