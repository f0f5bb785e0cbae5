// The layout in which the tensor-core stages read their weights, and the parameters of the kernel
// that packs them on each call.
//
// A panel is a sequence of steps. A step is the B operand of a GEMM with 64 columns, and has a slab
// for each 64 channels of K, already swizzled. The LayerNorm before the projections is not folded
// into them: its bias may cancel most of a channel, so the stages apply it in fp32, before they
// round.
//
//   matrices    (step, slab, term, 64 columns, 64 channels)
//   constants   (step, 32 x 2 columns): their scales and their biases. In bf16 there are no
//               scales, and the biases are stored twice, in the order of a thread's accumulator
//   table       (position): the norm's gain and shift. For t in fp16, the factors that undo the
//               scales of a and b follow
//
// fp16 has TF32's mantissa, and scale.cuh says how powers of two give it TF32's range.
#pragma once

#include "pairwise/tensors.hpp"

namespace cudakern::pairwise {

constexpr int kStepColumns = 64;
constexpr int kStepChannels = 32;  // of a or b; a step has their values' columns, then their gates'
constexpr int kSlabChannels = 64;
constexpr int kSlabBytes = kStepColumns * kSlabChannels * 2;
constexpr int kConstantBytes = kStepColumns * 2 * sizeof(float);
constexpr int kEntryBytes = 2 * sizeof(float);  // of a table

/// The channel at a given position of a GEMM's K, or of its columns.
///
/// Of every 32 positions, lane q of a quad holds 2q + {0, 1} + {0, 8, 16, 24}. The weights are
/// permuted so that these are runs of 2, 4 or 8 consecutive channels. A thread then moves its
/// fragments to and from global memory in 16-byte accesses, without going through shared memory.
CUTLASS_HOST_DEVICE constexpr int channel_at(unsigned position, unsigned run) {
  int lane = position / 2 % 4, held = position % 32 / 8 * 2 + position % 2;
  return position / 32 * 32 + (held & -run) * 4 + lane * run + (held & (run - 1));
}

/// The inverse of channel_at().
CUTLASS_HOST_DEVICE constexpr int position_at(unsigned channel, unsigned run) {
  int lane = channel >> (run / 4 + 1) & 3, held = (channel % 32 / 4 & -run) + (channel & (run - 1));
  return channel / 32 * 32 + held / 2 * 8 + lane * 2 + held % 2;
}

constexpr int kNaturalRun = 2;  // leaves every channel at its own position

struct Panel {
  Address matrices, constants, table;
  int steps;
  int step_bytes;   // of its matrices
  int table_bytes;  // in shared memory; 0 if the stage reads the table from global memory
  bool is_biased;

  void bind(const Call& call) { bind_all(call, matrices, constants, table); }

  Panel part(int first, int count) const {
    Panel some = *this;
    some.matrices = matrices.after(int64_t{first} * step_bytes);
    some.constants = constants.after(first * kConstantBytes);
    some.steps = count;
    return some;
  }
};

/// How one norm is packed into a table.
struct NormPacking {
  Layer layer;
  int width, run;
  int positions;  // the width, padded as the panel's K is
  Address table;
  bool has_unscales = false;
  /// There is no norm, and the gains only scale the channels. The table then has (scale, 1).
  bool only_scales = false;
  Address unscaled_table;  // may be absent. It has the norm's own gains and shifts
};

/// How one projection is packed into a panel.
struct Packing {
  Layer layer;
  int norm;  // the index in Pack::norms of the norm before it
  int rows, row_run;
  Panel panel;  // from its first step
  int first_column, step_rows;
  /// For a value in fp16: which of its channel's two factors in t's table undoes its scale.
  int unscale = -1;
};

struct Pack {
  static constexpr int kNorms = 4, kPackings = 6, kOfX = 0, kOfT = 1;

  DType dtype;
  int terms;
  NormPacking norms[kNorms];
  Packing packings[kPackings];

  Address cleared;  // see peaks.hpp
  int64_t cleared_bytes = 0;
  bool scales_planes = true;

  void enqueue(const Call& call) const;
};

}  // namespace cudakern::pairwise
