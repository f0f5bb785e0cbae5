// The Hopper skeleton with the policies that make it a plain GEMM with a bias.
#pragma once

#include "core/element.cuh"
#include "matmul/wgmma.hpp"
#include "sm90/bias_epilogue.cuh"
#include "sm90/persistent.cuh"
#include "sm90/tiled_loader.cuh"

namespace cudakern::matmul {

template <class Tiling_, int kStoreBuffers>
struct Wgmma {
  using Tiling = Tiling_;
  using Loader = sm90::TiledLoader<Tiling>;
  using Scheduler = sm90::TileScheduler;
  using Epilogue = sm90::BiasEpilogue<Tiling, kStoreBuffers>;
};

template <class Variant, int kSharedBytes>
const Kernel& wgmma_kernel() {
  using Tiling = typename Variant::Tiling;
  static_assert(sizeof(typename sm90::Skeleton<Variant>::Shared) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernel");
  static const WgmmaKernel kernel(
      {dtype_of<typename Tiling::Element>(), Tiling::kM, Tiling::kN, Tiling::kK, Tiling::kThreads},
      sm90::persistent_kernel<Variant>, kSharedBytes);
  return kernel;
}

}  // namespace cudakern::matmul
