// Reads a projection problem, and plans its catch-all.
#include "projection/projection.hpp"

#include "pairwise/composed.hpp"

namespace cudakern::projection {
namespace {

constexpr int kNorm = 1, kFirstLayer = 3;
constexpr Requirement require{"projection"};

int64_t total_width(const Projection& p) {
  int64_t width = 0;
  for (const PairTensor& output : p.outputs) width += output.width;
  return width;
}

class ComposedProjection : public Composed {
  BandedWork work(const Problem& problem) const override {
    Projection p = analyse(problem);
    return {p, p.modes, p.x.width, p.x.width + total_width(p), p.x.width * total_width(p)};
  }

  void add_steps(const Problem& problem, Bands& bands) const override {
    Projection p = analyse(problem);
    ChannelView rows = bands.normalise(p.x, p.norm);
    for (size_t i = 0; i < p.layers.size(); ++i) {
      bands.apply({p.layers[i].rows, bands.activate(rows, {p.layers[i]})}, {}, {p.outputs[i]});
    }
  }
};

}  // namespace

Projection analyse(const Problem& problem) {
  int rest = int(problem.tensors.size()) - kFirstLayer, count = rest / 3;
  require(rest % 3 == 0 && count >= 1 && count <= kMaxLayers,
          "takes x, a norm, up to four layers, and their outputs");
  Reader reader(problem, require);
  std::vector<int> slots;
  for (int i = 0; i < count; ++i) slots.push_back(kFirstLayer + 2 * count + i);

  Projection p{reader.numerics(), reader.modes(slots, false)};
  p.x = reader.pairs(p.modes, 0);
  p.norm = reader.norm(kNorm, p.x.width);
  for (int i = 0; i < count; ++i) {
    p.layers.push_back(reader.linear(kFirstLayer + 2 * i, p.x.width));
    p.outputs.push_back(reader.pairs(p.modes, slots[i]));
    require(problem.tensors[slots[i]] && p.outputs[i].width == p.layers[i].rows,
            "an output must have its layer's channels");
  }
  return p;
}

Traits traits(const Problem& problem) {
  Projection p = analyse(problem);
  Traits found = pair_traits(problem, p, p.modes, p.x);
  found["out_dtype"] = dtype_name(p.outputs.back().dtype);
  found["h"] = total_width(p);
  return found;
}

const Kernel& composed_kernel() {
  static const ComposedProjection kernel;
  return kernel;
}

}  // namespace cudakern::projection
