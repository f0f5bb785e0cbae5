// The cost estimate of trimul_plain, whose kernels are bound by their arithmetic.
#include "trimul/plain.hpp"

#include "pairwise/cost.hpp"

namespace cudakern::trimul {

double estimate_plain(const Update& u, const Device& device) {
  constexpr double kFlopsPerSm = 3e10;
  double flops = 2 * u.pairs() * ((4 * u.h + u.gate_width()) * u.c + (u.c + u.n) * u.h);
  return 4 * kLaunchUs + 1e6 * flops / (kFlopsPerSm * device.sm_count);
}

}  // namespace cudakern::trimul
