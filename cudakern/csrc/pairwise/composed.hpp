// The base of a family's catch-all, which runs band by band on the matmul family's GEMMs.
//
// Its run-time argument:
//   bands   the number of bands of pairs; 0 is the fewest that keep the workspace small
#pragma once

#include "core/composite.hpp"
#include "core/registry.hpp"
#include "pairwise/bands.hpp"
#include "pairwise/cost.hpp"
#include "sm80/cost.hpp"

namespace cudakern::pairwise {

/// What the bands and the estimate need to know of a problem.
struct BandedWork {
  Numerics numerics;
  PairModes modes;
  int64_t width;     // of the call's own pair tensors
  int64_t channels;  // of all of a band's matrices
  int64_t products;  // for each pair
};

class Composed : public Composite {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const final {
    work(problem).modes.window().check();
    return {{{"bands", 0}}};
  }

  double estimate(const Problem& problem, const Device& device, const Arguments&) const final {
    BandedWork w = work(problem);
    int bytes = dtype_bytes(w.numerics.dtype());
    double memory = 2.0 * bytes * (w.width + w.channels) / device.bytes_per_second;
    double flops = has_wgmma(device) ? kWgmmaFlopsPerSm : 1e6 * sm80::products_per_us(device);
    double arithmetic = double(bytes) * w.products / flops / device.sm_count;
    return 4 * kLaunchUs + 1e6 * w.modes.window().tiles() * kTilePairs * (memory + arithmetic);
  }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const final {
    BandedWork w = work(problem);
    int64_t width = option(problem, "frugal") ? ceil_div(w.width, 8) : w.width;  // narrower bands
    Bands bands(w.modes.window(), w.numerics, w.numerics.dtype(), device, delegate, w.channels,
                width, bands_asked(arguments));
    add_steps(problem, bands);
    Launches launches = bands.finish();
    return {{launches.workspace_bytes, w.modes.repeated(launches.enqueue)}};
  }

 private:
  /// Whether the products use wgmma. They do not on Hopper either, if the build is for other cards.
  static bool has_wgmma(const Device& device) {
    auto is_it = [](const Variant& each) { return each.kernel && each.architecture == "sm90"; };
    return device.capability == 90 && std::any_of(variants().begin(), variants().end(), is_it);
  }

  virtual BandedWork work(const Problem& problem) const = 0;
  virtual void add_steps(const Problem& problem, Bands& bands) const = 0;
};

}  // namespace cudakern::pairwise
