// The constants that the stages' cost models share.
//
// The models count bytes and arithmetic, and are not fitted. Few variants accept any one call, so
// the estimates need only put them in order and keep much slower ones out of autotuning.
#pragma once

namespace cudakern::pairwise {

constexpr double kLaunchUs = 8;
constexpr double kWgmmaFlopsPerSm = 5e12;

}  // namespace cudakern::pairwise
