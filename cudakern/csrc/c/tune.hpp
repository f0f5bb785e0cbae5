// Runs the core's autotuning for cudakern_tune().
#pragma once

#include "c/selection.hpp"

namespace cudakern::c {

/// Times `incumbent` and then the shortlist, and does the same for each part of the fastest.
/// The device must be current.
Selection tune(const Selection& incumbent, const std::vector<void*>& addresses, double seconds,
               cudaStream_t stream);

}  // namespace cudakern::c
