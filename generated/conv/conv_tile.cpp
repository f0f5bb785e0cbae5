// Generated from templates/conv/catch_all.cpp.j2 by `python -m codegen`. Do not edit.
#include "conv/catch_all.hpp"

namespace cudakern::conv {

const Kernel& conv_tile_kernel() { return tile_kernel(); }

}  // namespace cudakern::conv
