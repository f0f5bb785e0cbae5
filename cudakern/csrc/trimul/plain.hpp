// trimul_plain: the catch-all, on CUDA cores, for any GPU, width, stride and precision. A stage
// that runs alone is composed instead: see composed.hpp.
#pragma once

#include "core/kernel.hpp"

namespace cudakern::trimul {

const Kernel& plain_kernel();

}  // namespace cudakern::trimul
