// Weights as the tensor-core stages read them, and the launch that puts them so on each call.
//
// A panel is a run of steps. A step is the B operand of a 64-column product: a slab for each 64
// channels of K, already swizzled. The LayerNorm before a projection is folded in, so the stages
// only centre and scale their rows. The bias is one more product, with a row of ones.
//
//   matrices    (step, slab, term, 64 columns, 64 channels)
//   constants   for each step: (64 columns, 8 terms of half the bias), then a scale for each column
//
// In fp16, powers of two keep everything in range. A normalised row has a norm of at most sqrt(C),
// which bounds each channel of a and b; they are scaled to a limit at which no sum of N products
// can overflow, and emit scales t back. The rows of p_out, and those of a gate in two terms, are
// stretched, and their scales undo that.
#pragma once

#include "trimul/tensors.hpp"

namespace cudakern::trimul {

constexpr int kStepColumns = 64;
constexpr int kStepChannels = 32;  // of a or b: their values' columns, then their gates'
constexpr int kSlabChannels = 64;
constexpr int kSlabBytes = kStepColumns * kSlabChannels * 2;
constexpr int kBiasBytes = kStepColumns * 16;
constexpr int kConstantBytes = kBiasBytes + kStepColumns * sizeof(float);

/// In fp16, the last gate is kept this much too large, so that a nearly shut one keeps its bits.
constexpr float kGateScale = 1024;

/// The channel that stands at a position of a product's K, or of its columns.
///
/// Of every 32 positions, lane q of a quad holds 2q + {0, 1} + {0, 8, 16, 24}. The weights are
/// permuted so that these are runs of 2, 4 or 8 neighbouring channels. A thread then moves its
/// fragments to and from global memory in 16-byte accesses, with no shared memory between.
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
  Address matrices, constants;
  int steps;
  int step_bytes;  // of its matrices

  void bind(const Call& call) { bind_all(call, matrices, constants); }
};

/// One projection's way into a panel.
struct Packing {
  enum class Role { value, gate, output, output_after_gate };

  Role role;
  Layer layer, norm;
  int rows, depth;
  int row_run, depth_run;
  Panel panel;  // from its first step
  int first_column, step_rows;
  Address unscales;  // for a value in fp16: a float for each row
};

constexpr int kMaskPeaks = 1024;

struct Pack {
  static constexpr int kPackings = 6;

  Packing packings[kPackings];
  DType dtype;
  int terms;
  float operand_limit;

  Address mask_peaks;  // kMaskPeaks floats, or absent: see mask.cuh
  Pixels mask;
  int64_t items;
  int n;

  void enqueue(const Call& call) const;
};

/// A hidden gate stands between norm_out and p_out, so only this much of that norm's weight and
/// bias is folded into the panel. It leaves both within [-1, 1], which is safe in fp16.
CUTLASS_HOST_DEVICE float folded_gain(float weight, float bias) {
  float gain = fmaxf(fabsf(weight), fabsf(bias));
  return gain > 0 ? gain : 1;
}

}  // namespace cudakern::trimul
