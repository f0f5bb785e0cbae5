// The variants that launch map.cuh's kernel.
#pragma once

#include "core/driver.hpp"
#include "core/untuned.hpp"
#include "pointwise/task.hpp"

namespace cudakern::pointwise {

/// One instantiation of map_kernel.
struct MapInstance {
  Operation operation;
  size_t inputs;
  bool promotes;  // or else each input has the output's type
  const Entry* entry;
};

/// The built-in operations for one output type.
class MapKernel : public UntunedKernel {
 public:
  /// A problem runs on the first instance that takes it.
  MapKernel(DType dtype, std::vector<MapInstance> instances)
      : dtype_(dtype), instances_(std::move(instances)) {}

 private:
  Launches launches(const Problem& problem, const Device& device) const override;

  DType dtype_;
  std::vector<MapInstance> instances_;
};

/// Launches an instantiation that the caller compiled for this problem's types. The option
/// "kernel" is its CUkernel or CUfunction, which must stay loaded while the plan is in use.
const Kernel& compiled_kernel();

}  // namespace cudakern::pointwise
