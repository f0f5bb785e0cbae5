// Generated from templates/conv/catch_all.cpp.j2 by `python -m codegen`. Do not edit.
#include "conv/matmul.hpp"

namespace cudakern::conv {

const Kernel& conv_matmul_kernel() { return matmul_kernel(); }

}  // namespace cudakern::conv
