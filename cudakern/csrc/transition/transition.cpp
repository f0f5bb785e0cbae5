// Reads a transition problem, and plans its catch-all.
#include "transition/transition.hpp"

#include "pairwise/composed.hpp"

namespace cudakern::transition {
namespace {

constexpr int kNorm = 1, kUp = 3, kGate = 5, kDown = 7, kMask = 9, kValues = 10, kDropout = 11,
              kOut = 12;
constexpr Requirement require{"transition"};

class ComposedTransition : public Composed {
  BandedWork work(const Problem& problem) const override {
    Transition t = analyse(problem);
    int64_t hidden = int64_t{t.down.depth} * (t.has_values() ? 3 : 1);
    return {t, t.modes, t.x.width, t.x.width + hidden + t.out.width, t.products()};
  }

  void add_steps(const Problem& problem, Bands& bands) const override {
    Transition t = analyse(problem);
    ChannelView hidden =
        t.has_values() ? gated_values(t, bands)
                       : bands.activate(bands.normalise(t.x, t.norm), t.first, t.activation.kind);
    bands.apply({t.out.width, bands.activate(hidden, {t.down}), {}, {}, {}, t.mask},
                t.residual ? ChannelView{t.x} : ChannelView{}, {t.out}, {t.dropout});
  }

  static ChannelView gated_values(const Transition& t, Bands& bands) {
    int h = t.down.depth;
    StackedLayers gate = bands.stack({t.first[0]}, t.norm, h, t.x.width);
    ChannelView rows = bands.normalise({t.x}, gate).rows, hidden = bands.matrix(h);
    ChannelView logits = bands.project(rows, gate, bands.matrix(h, bands.real()));
    bands.apply({h}, {t.values}, hidden);
    bands.apply({h, hidden, {}, logits, gate.bias(0)}, {}, hidden);
    return hidden;
  }
};

}  // namespace

Transition analyse(const Problem& problem) {
  const auto& tensors = problem.tensors;
  require(tensors.size() == kOut + 1 && tensors[kOut],
          "takes x, four layers' weights and biases, a mask, values, a dropout mask and out");
  Reader reader(problem, require);
  bool has_values = tensors[kValues].has_value();

  Transition t{reader.numerics(), reader.modes({kValues, kDropout, kOut}, false, kMask)};
  t.x = reader.pairs(t.modes, 0), t.out = reader.pairs(t.modes, kOut);
  t.mask = reader.mask(t.modes, kMask), t.values = reader.pairs(t.modes, kValues);
  t.dropout = reader.pairs(t.modes, kDropout);
  t.norm = reader.norm(kNorm, t.x.width);
  t.activation = Activation::of(problem), t.residual = option(problem, "residual");
  if (tensors[kGate] || has_values) t.first.push_back(reader.linear(kGate, t.x.width));
  if (!has_values) t.first.push_back(reader.linear(kUp, t.x.width));
  int h = t.first[0].rows;
  t.down = reader.linear(kDown, h);
  require((has_values ? t.values.width : t.first.back().rows) == h, "the hidden widths differ");
  require(t.down.rows == t.out.width && (!t.residual || t.out.width == t.x.width),
          "out must have down's channels, and with a residual x's");
  require(!tensors[kDropout] || t.dropout.width == t.out.width, "the dropout mask is unfit");
  require(!has_values || (!tensors[kUp] && t.activation.kind == Activation::sigmoid),
          "values take the place of up, and go with a sigmoid");
  return t;
}

Traits traits(const Problem& problem) {
  Transition t = analyse(problem);
  Traits found = pair_traits(problem, t, t.modes, t.x);
  found["out_dtype"] = dtype_name(t.out.dtype);
  found["hidden"] = t.has_values() ? "values" : t.first.size() == 2 ? "gated" : "plain";
  found["h"] = t.down.depth, found["out"] = t.out.width;
  return found;
}

const Kernel& composed_kernel() {
  static const ComposedTransition kernel;
  return kernel;
}

}  // namespace cudakern::transition
