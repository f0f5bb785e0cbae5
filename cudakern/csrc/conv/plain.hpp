// The catch-alls on CUDA cores: any arguments, strides, size and float type.
#pragma once

#include "core/kernel.hpp"

namespace cudakern::conv {

/// One output a thread. It suits groups of few channels.
const Kernel& direct_kernel();
/// 64 x 64 outputs a block, through shared memory.
const Kernel& tile_kernel();

}  // namespace cudakern::conv
