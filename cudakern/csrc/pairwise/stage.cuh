// Makes a kernel of a stage.
#pragma once

#include "pairwise/resident.cuh"

namespace cudakern::pairwise {

/// `Variant` only makes the kernel's name, so that files which share a stage keep their own copies.
template <class Variant, class Stage>
__global__ void __launch_bounds__(Stage::kWarpgroups* kWarpgroupThreads, 1)
    resident_kernel(const __grid_constant__ typename Stage::Params params) {
  Stage::run(params, shared_memory<typename Stage::SharedStorage>());
}

template <class Variant, class Stage>
StageKernel stage_of() {
  static const Entry entry(resident_kernel<Variant, Stage>, sizeof(typename Stage::SharedStorage));
  return {&entry, Stage::kWarpgroups, Stage::kPanelBytes};
}

template <class Math>
constexpr OperandFormat format_of() {
  return {Math::Gpu::kIsPortable, dtype_of<typename Math::Element>(), Math::kTerms};
}

}  // namespace cudakern::pairwise
