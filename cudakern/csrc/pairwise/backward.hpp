// Planning for a backward pass through a norm and the layers after it, in one kernel: backward.cuh.
//
// The kernel stores the gradients of the layers' results, and the layers' inputs, in a band's
// matrices. The matmul family then multiplies those, which gives the weights' gradients.
#pragma once

#include "pairwise/stage.hpp"
#include "pairwise/sums.hpp"

namespace cudakern::pairwise {

/// Where a layer's input is stored. In 16 bits, a group of ones follows it if there is a bias,
/// whose gradient is then a column of the weight's. In TF32 that product would round the terms,
/// which PyTorch does not. Both are absent if no parameter needs a gradient.
struct LayerInput {
  ChannelView rows, ones;
  bool is_biased;

  void bind(const Call& call) { bind_all(call, rows, ones); }
};

struct NormedInput : LayerInput {
  Address table;  // the norm's gains and shifts, with no scales

  void bind(const Call& call) { LayerInput::bind(call), table.bind(call); }
};

/// grads * weights, which is the gradient of some layers' input.
struct BackProduct {
  Panel panel;
  ChannelView grads;
  int chunks;

  void bind(const Call& call) { bind_all(call, panel, grads); }
};

/// A tile takes the weights in this order: for each chunk a step of `lead`, if that has any, and
/// some steps of `first`; and then a slab for each chunk of each back product.
struct BackwardParams {
  Band band;
  PairTensor x, mask, dy, dropout, prior_grad, residual, out;
  float eps;
  NormedInput z;
  Panel lead, first;
  int chunks;
  cutlass::FastDivmod chunk_pieces, tile_pieces;
  BackProduct backs[2];
  Address norm_sums;  // in NormGrad's layout, summed over the bands; or absent

  void bind(const Call& call) {
    bind_all(call, x, mask, dy, dropout, prior_grad, residual, out, z, lead, first, backs[0],
             backs[1], norm_sums);
  }
};

struct BackwardFormat : OperandFormat {
  int c;  // the most channels of a norm, and of dy

  /// Throws Refusal unless the kernel takes these tensors, and a back product of `depth` channels.
  void check(const Numerics& numerics, const BackwardParams& p, int64_t depth) const;
  using OperandFormat::check;
};

/// The same layer with its input and output exchanged, and no bias.
Linear transposed(const Layer& layer, int rows, int depth);

/// Fills in one launch's panels and matrices.
class BackwardLaunch {
 public:
  BackwardLaunch(const BackwardFormat& format, const StageKernel& kernel, const Device& device,
                 Bands& bands, BackwardParams& params, bool trains);

  /// The run in which a thread has a band's channels, unless they come from another tensor.
  int run() const { return 16 / dtype_bytes(bands_.dtype()); }
  /// For the kernel to store in.
  static ChannelView stored(ChannelView matrix, int run);
  /// Gives `input` its matrix, if a parameter needs a gradient.
  void keep(LayerInput& input, int width, int run, bool is_biased);

  /// Begins a panel of layers on a norm of `rows`. With no `normed`, there is no norm.
  Panel add_panel(int steps, const PairTensor& rows, const Layer& norm = {},
                  NormedInput* normed = nullptr);
  /// Packs a layer into some of the last panel's steps.
  void add_layer(const Layer& layer, int rows, int run, const Panel& steps, int first_column = 0,
                 int step_rows = kStepColumns);
  /// `layer` is transposed. Its result has the channels in runs of `run`.
  void add_back_product(const Linear& layer, const ChannelView& grads, int run);
  /// The partial gradients of the norm that the kernel goes back through.
  PartialGrads add_norm_sums(int run);

  template <class Params>
  void launch(const Params& params) {
    finish_params();
    unsigned warps = 4 * kernel_.warpgroups;
    bands_.launch(*kernel_.entry, int64_t{blocks_} * warps, params, warps);
  }

 private:
  void finish_params();
  Address reserve(int64_t bytes);

  BackwardFormat format_;
  StageKernel kernel_;
  Bands& bands_;
  BackwardParams& p_;
  bool trains_;
  int blocks_;
  Pack pack_;
  int norms_ = 0, packings_ = 0, backs_ = 0;
};

/// Adds the product that gives the partial gradients of `layers` layers. Their results' gradients
/// lie side by side in `grads`, each `rows` wide before its padding.
std::vector<PartialGrads> add_weight_grads(Bands& bands, const ChannelView& grads,
                                           const LayerInput& input, int layers = 1, int rows = 0);

}  // namespace cudakern::pairwise
