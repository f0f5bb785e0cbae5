// Generated from templates/quantize/streaming.cpp.j2 by `python -m codegen`. Do not edit.
#include "quantize/quantization.hpp"

namespace cudakern::quantize {

const Kernel& quantize_held_kernel() { return held_kernel(); }

}  // namespace cudakern::quantize
