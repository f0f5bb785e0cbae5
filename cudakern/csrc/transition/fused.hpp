// Planning for the tensor-core variants, which pack the weights and then run fused.cuh. They have
// no run-time arguments.
#pragma once

#include "pairwise/stage.hpp"
#include "transition/transition.hpp"

namespace cudakern::transition {

/// A chunk is kSlabChannels hidden channels. Its weights come in pieces of equal size: one step of
/// the first layer, or two if that is gated, and then one slab of each of down's steps. In exact
/// fp32, each slab is a piece.
struct Params {
  Partition partition;
  PairTensor x, mask, values, dropout, residual, out;
  float eps;
  Activation activation;
  Panel first;
  Panel down;  // in fp16, its table has the scales of the hidden channels
  int chunks;
  bool is_gated;
  cutlass::FastDivmod chunk_pieces, tile_pieces;
};

class FusedTransition : public Kernel {
 public:
  struct Shape : OperandFormat {
    int c;  // the most channels of x and of out
    int stages;
    StageKernel stage;
  };

  explicit FusedTransition(const Shape& shape) : shape_(shape) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  Transition accepted(const Problem& problem) const;

  Shape shape_;
};

}  // namespace cudakern::transition
