// Generated from templates/conv/plain.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/plain.hpp"

namespace cudakern::conv {

const Kernel& conv_tile_kernel() { return tile_kernel(); }

}  // namespace cudakern::conv
