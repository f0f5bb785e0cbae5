// The kernel parameters of the tensor-core stages. They use no CuTe types, so planning does not
// need CuTe.
#pragma once

#include <cuda.h>

#include "pairwise/stage.hpp"
#include "sm90/params.hpp"
#include "trimul/peaks.hpp"

namespace cudakern::trimul {

/// Where a and b go: (term, item, channel, pair).
struct PlaneParams {
  Address full, banded;
  int64_t plane_bytes, term_bytes[2];
  int channels, steps;  // of each
  int cached_channels;  // the others are stored as evict-first
  bool is_wide;         // in fp32, for a stage that runs alone
};

/// The gate of the output or of t, if the project stage stores it.
struct StoredGate {
  Address stored;  // (tile, step, vector, thread)
  int steps;
  bool is_narrow;  // in the arithmetic's type, and not in fp32
};

struct ProjectParams {
  Partition partition;
  PairTensor x, mask;
  float eps;
  Panel panel;     // some of the steps of the full operand, the banded one, and the gate
  int first_step;  // the index of the panel's first step among all of those
  PlaneParams planes;
  StoredGate gates;
  bool launches_next_early;
  bool is_rerun;  // in fp16, the second launch of peaks.hpp
  Peaks peaks;
};

struct OutputParams {
  CUtensorMap t_map;  // (pair, channel, item)
  Partition partition;
  PairTensor t, x, dropout, residual, out;
  float eps;
  Panel panel, gate_panel;
  StoredGate gates;
  bool hidden_gate, discards_t;
};

constexpr int kSplitTile = 128;

/// The products that make up the contraction in split.cuh: low * high, high * high, high * low.
struct SplitLoaderParams {
  sm90::LoaderParams terms[3];
};

using SplitParams =
    sm90::KernelParams<SplitLoaderParams, sm90::SchedulerParams, sm90::EpilogueParams>;

}  // namespace cudakern::trimul
