// A convolution with one tap is a matrix product over the pixels, so the matmul family can run it.
// That family has finer tiles, less to set up, and TF32 sums over pixels on Hopper's tensor cores.
#pragma once

#include "core/kernel.hpp"

namespace cudakern::conv {

const Kernel& matmul_kernel();

}  // namespace cudakern::conv
