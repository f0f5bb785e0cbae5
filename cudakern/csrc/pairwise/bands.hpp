// Plans a stage as GEMMs of the matmul family, with norm and gating kernels between
// them.
//
// The intermediates are matrices in the workspace, with a row for each pair. To bound their size,
// the tiles are divided into bands, and the stage runs once for each band. The last band is padded
// with zeros, so all bands share their plans.
#pragma once

#include "core/activation.hpp"
#include "core/driver.hpp"
#include "pairwise/part.hpp"

namespace cudakern::pairwise {

/// A thread takes this many channels, and a band's rows are padded by zeros to a multiple of it.
constexpr int kThreadChannels = 8;
/// A group is the channels that a warp takes at a time.
constexpr int kGroupChannels = 4 * kThreadChannels;
constexpr int kBandWarps = 4;
/// The warps in a block of a norm's kernel. A set of them shares each warp tile, which is 16 pairs.
constexpr int kNormBlockWarps = 8;

/// A set has a warp for each group of channels, as far as the block allows. A block covers at most
/// one tile.
CUTLASS_HOST_DEVICE constexpr int warp_set_size(int width) {
  return width > 4 * kGroupChannels ? 8 : width > 2 * kGroupChannels ? 4 : 2;
}

/// The blocks of a gating kernel that an SM holds. Wider types need more registers.
constexpr int gating_blocks_per_sm(int element_bytes) {
  return element_bytes == 2 ? 3 : 8 / element_bytes;
}

/// The same for a norm's kernel.
constexpr int norm_blocks_per_sm(int element_bytes, bool is_wide) {
  return std::max(1, (is_wide ? 4 : 8) / element_bytes);
}

/// The same for the kernel of a norm's gradient.
constexpr int norm_grad_blocks_per_sm(int element_bytes) { return element_bytes == 8 ? 1 : 2; }

struct Band {
  Grid grid;
  int tiles, index;

  CUTLASS_HOST_DEVICE int warp_tiles() const { return tiles * (kTilePairs / kWarpPairs); }
  CUTLASS_HOST_DEVICE int64_t pairs() const { return int64_t{tiles} * kTilePairs; }
};

/// Some channels of every pair: in a pair tensor, in planes, or in a band's matrix. Planes and
/// matrices have the stage's working type, except that the gates' logits have the accumulator type.
struct ChannelView : PairTensor {
  enum class Kind { pair_tensor, planes, band };
  Kind kind = Kind::pair_tensor;

  CUTLASS_HOST_DEVICE int padded() const { return round_up(width, kThreadChannels); }

  /// One of several matrices that lie side by side, each `each` wide before its padding.
  ChannelView part(int index, int each) const;
};

/// `count` arrays, `stride` elements apart, that are yet to be added up.
struct PartialSums {
  Address first;
  int count;
  int64_t stride;
};

/// A LayerNorm's result, and what its gradient needs.
struct NormResult {
  /// A pair's channels are normalised as (value - centre) * scale + shift.
  enum Term { kCentre, kScale, kShift, kTerms };

  ChannelView from, rows;
  Address affine;  // as in StackedLayers
  Address terms;   // (Term, pair)

  void bind(const Call& call) { bind_all(call, from, rows, affine, terms); }
};

/// out = residual + the gradient of a norm's input, where its result's is upstream + prior_grad.
struct NormGradient {
  NormResult normed;
  ChannelView upstream, prior_grad, residual, out;
};

/// Layers of one shape in the working type, each padded, one above the other. The last one may be
/// shorter.
struct StackedLayers {
  Address weights;
  DType dtype;
  Matrix biases;
  Address affine;  // of the norm before them: its padded gains, and then its shifts
  int layers, rows, depth, last_rows;

  CUTLASS_HOST_DEVICE int height() const {
    return (layers - 1) * round_up(rows, kThreadChannels) + round_up(last_rows, kThreadChannels);
  }
  Matrix bias(int layer) const;
  StackedLayers part(int first, int count) const;
};

/// mask * sigmoid(gate + gate_bias) * (value + value_bias). Any may be absent.
struct Gating {
  int width;
  ChannelView value;
  Matrix value_bias;
  ChannelView gate;
  Matrix gate_bias;
  PairTensor mask;

  void bind(const Call& call) { bind_all(call, value, value_bias, gate, gate_bias, mask); }
};

struct StackParams {
  static constexpr int kMaxLayers = 5;

  Layer norm;
  StackedLayers to;
  bool transposes;
  Layer layers[kMaxLayers];
};

class Bands {
 public:
  /// The intermediates are of `dtype`. `channels` is the total width of a band's matrices. If
  /// `count` is 0, the number of bands is chosen from that, and from the `width` of the call's own
  /// tensors.
  Bands(const Window& window, const Numerics& numerics, DType dtype, const Device& device,
        const Delegate& delegate, int64_t channels, int64_t width, int count);

  const Band& band() const { return band_; }
  int count() const { return count_; }
  DType dtype() const { return dtype_; }
  /// The accumulator type.
  DType real() const { return dtype_ == DType::f64 ? dtype_ : DType::f32; }
  WorkspaceLayout& workspace() { return workspace_; }

  Address reserve_reals(int64_t count);
  ChannelView matrix(int width, DType dtype);
  ChannelView matrix(int width) { return matrix(width, dtype_); }
  /// One whose rows start at cache lines.
  ChannelView aligned_matrix(int width);

  /// How many warps divide a band's pairs in a gating kernel, for each group of `width` channels.
  int splits(int width) const;

  /// Adds a step that copies the layers into the workspace, once, before the first band.
  StackedLayers stack(const std::vector<Layer>& layers, const Layer& norm, int rows, int depth,
                      int last_rows = 0);

  /// The transpose of such a stack, as one layer. Its K is the stack's height.
  Linear stack_transposed(const std::vector<Layer>& layers, int rows, int depth, int last_rows);
  void add_before(Step step) { before_.push_back(std::move(step)); }

  // Each of these adds a step to every band.

  /// Applies the norm that comes before `layers`.
  NormResult normalise(const ChannelView& from, const StackedLayers& layers);
  ChannelView normalise(const PairTensor& from, const Layer& norm);
  /// Gives the partial gradients of the gains and the shifts, if it `trains`.
  PartialSums normalise_back(const NormGradient& gradient, bool trains);
  /// to = rows * weights'. Gives `to`.
  ChannelView project(const ChannelView& rows, const StackedLayers& layers, const ChannelView& to,
                      bool adds_bias = false);
  /// The same without rounding, since the gradient must use exactly the gates that the fused
  /// forward pass computed. The result goes into `spare` if that has the accumulator type.
  ChannelView project_gates(const ChannelView& rows, const StackedLayers& layers,
                            const ChannelView& spare);
  /// activation(first), or activation(first) * second for two layers, with their biases. It reads
  /// the weights in place if they need no padding, and the matmul family takes their types.
  ChannelView activate(const ChannelView& rows, const std::vector<Linear>& layers,
                       Activation::Kind activation = Activation::none);
  /// out = residual + the gating, times the dropout mask
  void apply(const Gating& gating, const ChannelView& residual, const ChannelView& out,
             const ChannelView& dropout = {});
  /// `grad` times a dropout mask, if there is one.
  ChannelView dropped(const ChannelView& grad, const PairTensor& dropout);
  /// to = grad * weights
  void project_back(const ChannelView& grad, const StackedLayers& layers, const ChannelView& to);
  /// grad' * rows, with one part for each band.
  PartialSums sum_products(const ChannelView& grad, const ChannelView& rows);

  /// Another family's problem, whose last operand moves by `band_bytes` a band.
  void add_part(const std::string& op, const Operands& operands, const Options& options,
                int64_t band_bytes = 0);

  void add(std::function<void(const Call&, const Band&)> step);

  /// The launch may overlap the previous kernel, so the kernel must begin by waiting for that one.
  template <class Params>
  void launch(const Entry& entry, int64_t warps, const Params& fixed,
              unsigned block_warps = kBandWarps) {
    add([=, &entry](const Call& call, const Band& band) {
      Params p = fixed;
      p.band = band;
      p.bind(call);
      entry.launch({unsigned(ceil_div(warps, block_warps)), 32 * block_warps, 1, true}, &p, call);
    });
  }

  /// `last`, unless it is empty, runs after the bands.
  Launches finish(Step last = {});

 private:
  StackedLayers add_stack(StackParams fixed, const std::vector<Layer>& layers);
  /// The operands and options are the matmul family's. The output moves by `band_bytes` a band.
  void multiply(Operands operands, int64_t band_bytes = 0, Options options = {});

  Numerics numerics_;
  int sm_count_;
  const Delegate& delegate_;
  DType dtype_;
  Band band_;
  int count_;
  WorkspaceLayout workspace_;
  int64_t scratch_bytes_ = 0;  // the parts' own workspace, which they share
  std::vector<Step> before_;
  std::vector<std::function<void(const Call&, int band, char* scratch)>> steps_;
};

/// The run-time argument "bands", which is a composed variant's only one.
int bands_asked(const Arguments& arguments);

struct NormaliseParams {
  Band band;
  NormResult normed;
  double eps;

  void bind(const Call& call) { normed.bind(call); }
};

struct NormGradParams : NormGradient {
  Band band;
  int warp_sets;
  Address sums;  // (warp set, gains or shifts, channel), or absent. Summed over the bands

  void bind(const Call& call) { bind_all(call, normed, upstream, prior_grad, residual, out, sums); }
};

struct GateParams {
  Band band;
  int splits;
  Gating gating;
  ChannelView residual, out, dropout;

  void bind(const Call& call) { bind_all(call, gating, residual, out, dropout); }
};

// The kernels, for a working type.
const Entry& stack_entry(DType dtype);
const Entry& normalise_entry(DType dtype, int width);
const Entry& norm_grad_entry(DType dtype, int width);
const Entry& gate_entry(DType dtype);

}  // namespace cudakern::pairwise
