// Chooses by measuring, with the core's stopwatch.
#pragma once

#include "c/selection.hpp"

namespace cudakern::c {

/// Races the candidates, with `incumbent` first, and then those for each of the winner's parts.
/// The device must be current.
Selection race(const Query& query, const Selection& incumbent, const std::vector<void*>& addresses,
               double seconds, cudaStream_t stream);

}  // namespace cudakern::c
