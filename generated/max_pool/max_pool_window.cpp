// Generated from templates/max_pool/streaming.cpp.j2 by `python -m codegen`. Do not edit.
#include "max_pool/pool.hpp"

namespace cudakern::max_pool {

const Kernel& max_pool_window_kernel() { return window_kernel(); }

}  // namespace cudakern::max_pool
