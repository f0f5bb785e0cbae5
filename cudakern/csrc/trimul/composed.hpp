// Plans the project stage or the output stage alone, from the matmul family's GEMMs. That works for
// any GPU, width, stride and type. The stages' gradients start with the same steps.
//
// Their run-time argument:
//   bands   the number of bands of pairs; 0 is the fewest that keep the workspace small
#pragma once

#include "pairwise/bands.hpp"
#include "trimul/pipeline.hpp"

namespace cudakern::trimul {

class StageBands : public Bands {
 public:
  /// Throws Refusal if the arguments or the sizes are out of range.
  StageBands(const Update& u, const Device& device, const Arguments& arguments,
             const Delegate& delegate, int64_t channels)
      : Bands(full_window(u), u, working_dtype(u), device, delegate, channels, std::max(u.c, u.h),
              bands_asked(arguments)),
        u_(u) {}

  const Update& update() const { return u_; }

  ChannelView planes(int slot) const {
    return {full_window(u_).planes({slot}, dtype(), u_.h), ChannelView::Kind::planes};
  }

 private:
  Update u_;
};

/// The channels of a band that the logits of `gates` gates need beyond their spare matrix.
int64_t gate_channels(const Update& update, int64_t gates);

/// The project stage's steps before its gating. `products` has the values of a and b, followed by
/// space for the gradients of their gates.
struct ProjectLayers {
  StackedLayers stacked;
  NormResult x;
  ChannelView products;
  Gating gatings[2];

  explicit ProjectLayers(StageBands& bands);
};

/// The output stage's steps before its gating. With a hidden gate they do not include p_out.
struct OutputLayers {
  StackedLayers p_out, g_out;
  NormResult x, t;
  Gating gating;
  ChannelView spare;  // as wide as the gate, whose logits it may hold

  OutputLayers(StageBands& bands, int t_slot);
};

Launches compose_stage(const Update& update, const Device& device, const Arguments& arguments,
                       const Delegate& delegate);

}  // namespace cudakern::trimul
