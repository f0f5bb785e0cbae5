// What the host passes to the Hopper stages. Plain data, so that planning needs no CuTe.
#pragma once

#include <cuda.h>

#include "sm90/params.hpp"
#include "trimul/panel.hpp"

namespace cudakern::trimul {

/// Blocks divide a panel's steps into `parts`, and the blocks of each part divide the tiles.
struct Sharing {
  Grid grid;
  cutlass::FastDivmod parts;
  int workers;  // blocks for each part
  int lead;
};

struct ProjectParams {
  CUtensorMap planes[2];  // of the whole and the block: (pixel, channel, item, term)
  Sharing sharing;
  Pixels x, mask;
  Address mask_peaks;
  float eps;
  Panel panel;  // steps of the whole, of the block, and of the gate
  int first_step, steps;
  int operand_steps;
  Address gates;  // (tile, step, vector, thread)
  int gate_steps;
};

struct EmitParams {
  CUtensorMap t_map;  // (pixel, channel, item)
  Sharing sharing;
  Pixels t, x, residual, out;
  float eps;
  Panel panel, gate_panel;
  Address gates;
  int gate_steps;
  bool hidden_gate;
  Layer norm;                       // read only with a hidden gate
  Address unscales[2], mask_peaks;  // read only in fp16
};

constexpr int kSplitTile = 128;

/// The products that make up an fp32-class contraction: low * high, high * high, high * low.
struct SplitLoaderParams {
  sm90::LoaderParams terms[3];
};

using SplitParams =
    sm90::KernelParams<SplitLoaderParams, sm90::SchedulerParams, sm90::EpilogueParams>;

}  // namespace cudakern::trimul
