// The tensor-core variants' rules, cost estimate and launches: see fused.hpp.
#include "pairwise_grad/fused.hpp"

#include "pairwise/cost.hpp"
#include "pairwise_grad/attention.hpp"

namespace cudakern::pairwise_grad {
namespace {

/// The tensors of the first phase, of the second, or of both.
FusedParams params_of(const Gradient& g, bool has_first, bool has_second) {
  FusedParams p{};
  p.x = g.x, p.eps = g.eps;
  if (has_first) {
    p.dy = g.dy, p.dropout = g.dropout, p.activation = g.activation;
    if (g.op == Op::transition) p.mask = g.mask;
    p.form = g.op == Op::self_attention ? Form::values
             : g.first.size() == 2      ? Form::gated
                                        : Form::clamped;
  }
  if (has_second) p.out = g.dx, p.residual = g.residual ? g.dy : PairTensor{};
  return p;
}

class Backward {
 public:
  Backward(const Problem& problem, const Gradient& gradient, const BackwardFormat& format,
           const StageKernel& kernel, const Device& device, Bands& bands)
      : problem_(problem),
        g_(gradient),
        format_(format),
        kernel_(kernel),
        device_(device),
        bands_(bands),
        h_(g_.first[0].rows),
        grads_(bands.aligned_matrix(g_.first_channels())) {}

  Launches launches() {
    g_.op == Op::pair_bias ? pair_bias() : g_.op == Op::transition ? transition() : attention();
    return bands_.finish(g_.trains ? finish_sums(g_, of_norm_, of_first_, of_last_) : Step{});
  }

 private:
  void pair_bias() {
    bands_.apply({h_}, {g_.dy}, grads_);
    second_phase_alone();
  }

  void transition() {
    FusedParams p = params_of(g_, true, true);
    BackwardLaunch launch = launch_of(p);
    p.value_grads = launch.stored(grads_.part(1, h_), launch.run());
    add_first_phase(launch, p, g_.first, grads_.part(0, h_));
    add_second_phase(launch, p);
    launch.launch(p);
    add_first_weight_grads(p), add_last_weight_grad(p);
  }

  void attention() {
    AttentionParts parts(g_, bands_, bands_.aligned_matrix(3 * h_));
    parts.project(problem_);
    FusedParams p = params_of(g_, true, false);
    p.values = g_.values;
    if (p.values.slot == Address::kAbsent) p.values = parts.attend(bands_.matrix(h_));

    BackwardLaunch launch = launch_of(p);
    p.value_grads = launch.stored(bands_.matrix(h_), launch.run());
    p.cleared = launch.stored(grads_.part(0, 3 * h_), launch.run());
    add_first_phase(launch, p, {g_.first[kGate]}, grads_.part(kGate, h_));
    launch.launch(p);
    add_last_weight_grad(p);
    parts.differentiate(p.value_grads, grads_);
    second_phase_alone();
  }

  void second_phase_alone() {
    FusedParams p = params_of(g_, false, true);
    BackwardLaunch launch = launch_of(p);
    p.first = launch.add_panel(0, g_.x, g_.norm, &p.z);
    add_second_phase(launch, p);
    launch.launch(p);
    add_first_weight_grads(p);
  }

  /// `layers` is the one that is activated, and then any that it gates.
  void add_first_phase(BackwardLaunch& launch, FusedParams& p, const std::vector<Linear>& layers,
                       const ChannelView& gate_grads) {
    int run = launch.run(), count = layers.size(), step_rows = kStepColumns / count;
    p.chunks = ceil_div(h_, kSlabChannels);
    p.lead = launch.add_panel(p.chunks, g_.dy);
    launch.add_layer(transposed(g_.last, g_.last.rows, h_), h_, run, p.lead);
    p.first = launch.add_panel(count * p.chunks, g_.x, g_.norm, &p.z);
    for (int i = 0; i < count; ++i)
      launch.add_layer(layers[i], h_, run, p.first, i * step_rows, step_rows);
    p.gate_grads = launch.stored(gate_grads, run);
    launch.keep(p.masked_dy, g_.dy.width, g_.dy.run, false);
    launch.keep(p.hidden, h_, run, g_.last.is_biased());
  }

  void add_second_phase(BackwardLaunch& launch, FusedParams& p) {
    bool is_biased = std::any_of(g_.first.begin(), g_.first.end(), std::mem_fn(&Layer::is_biased));
    launch.keep(p.z, g_.x.width, g_.x.run, is_biased);
    Linear weights = bands_.stack_transposed({g_.first.begin(), g_.first.end()}, h_, g_.x.width,
                                             g_.first.back().rows);
    launch.add_back_product(weights, grads_, g_.x.run);
    of_norm_ = launch.add_norm_sums(g_.x.run);
  }

  void add_first_weight_grads(const FusedParams& p) {
    if (g_.trains) of_first_ = add_weight_grads(bands_, grads_, p.z, g_.first.size(), h_);
  }

  void add_last_weight_grad(const FusedParams& p) {
    if (g_.trains) of_last_ = add_weight_grads(bands_, p.masked_dy.rows, p.hidden)[0];
  }

  BackwardLaunch launch_of(FusedParams& p) const {
    return {format_, kernel_, device_, bands_, p, g_.trains};
  }

  const Problem& problem_;
  const Gradient& g_;
  const BackwardFormat& format_;
  const StageKernel& kernel_;
  const Device& device_;
  Bands& bands_;
  int h_;
  ChannelView grads_;  // of the first layers' results
  PartialGrads of_norm_, of_last_;
  std::vector<PartialGrads> of_first_;
};

}  // namespace

Gradient FusedGradient::accepted(const Problem& problem) const {
  Gradient g = analyse(problem);
  g.modes.window().check();
  FusedParams p = params_of(g, g.op != Op::pair_bias, true);
  format_.check(g, p, g.first_channels());
  if (g.op == Op::transition &&
      !(p.form == Form::gated ? g.activation.kind == Activation::silu : g.activation.is_clamp())) {
    throw Refusal("takes silu with a gate, and relu or relu6 without one");
  }
  if (g.op == Op::self_attention) {
    if (g.first[0].rows % kThreadChannels) throw Refusal("needs an H that is a multiple of 8");
    if (g.values.slot != Address::kAbsent) format_.check(g.values, true);
  }
  return g;
}

std::vector<Arguments> FusedGradient::candidates(const Problem& problem, const Device&) const {
  accepted(problem);
  return {{{"bands", 0}}};
}

double FusedGradient::estimate(const Problem& problem, const Device& device,
                               const Arguments&) const {
  Gradient g = analyse(problem);
  double channels = g.first_channels() + g.last.depth;
  double seconds = format_.seconds(device, dtype_bytes(g.dtype()) * (6 * g.x.width + 2 * channels),
                                   0, 3 * format_.c * channels);
  return 6 * kLaunchUs + 1e6 * g.modes.window().tiles() * kTilePairs * seconds;
}

Composition FusedGradient::compose(const Problem& problem, const Device& device,
                                   const Arguments& arguments, const Delegate& delegate) const {
  Gradient g = accepted(problem);
  Bands bands = bands_for(g, device, arguments, delegate);
  return {Backward(problem, g, format_, kernel_, device, bands).launches()};
}

}  // namespace cudakern::pairwise_grad
