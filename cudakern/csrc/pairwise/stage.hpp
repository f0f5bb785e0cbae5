// The host's view of a tensor-core stage: its arithmetic, its panels, and its share of the GPU.
#pragma once

#include "core/arguments.hpp"
#include "core/driver.hpp"
#include "pairwise/panel.hpp"
#include "pairwise/reader.hpp"

namespace cudakern::pairwise {

/// Blocks divide a panel's steps into `parts`, and the blocks of each part divide the tiles.
struct Partition {
  Grid grid;
  cutlass::FastDivmod parts;
  int blocks_per_part;
  /// 1, or `parts` if neighbouring parts alternate, tile by tile, in computing a step that lies
  /// between their ranges. That keeps them at the same tile, so that all but one find x in L2.
  int rotations;

  /// Every block gets a tile, so none exits before its weights have loaded.
  static Partition of(const Window& window, int parts, const Device& device);
};

/// A run-time argument that gives a number of parts, where 0 is the `fewest`.
int take_parts(ArgumentReader& arguments, const std::string& name, int fewest, int most);

/// The operands of a variant's MMAs.
struct OperandFormat {
  bool is_portable;
  DType dtype;
  int terms;

  bool is_scaled() const { return dtype == DType::f16; }
  /// Throws Refusal unless it has this precision.
  void check(Precision precision) const;
  /// Throws Refusal unless a stage can address these pairs and, if `needs_vectors`, move them in
  /// vectors.
  void check(const PairTensor& pairs, bool needs_vectors) const;
  /// Throws Refusal unless a dropout mask is absent, or can be read as the tensor that it is for.
  void check_dropout(const PairTensor& dropout, const PairTensor& of) const;
  /// The stages have vectors only for fp32 and their own 16-bit type.
  PairTensor accessed(PairTensor pairs) const;

  /// A stage's seconds for one pair. It is bound by its bytes through memory, by its bytes through
  /// L2, or by its multiply-adds.
  double seconds(const Device& device, double memory_bytes, double l2_bytes, double products) const;
};

/// The sizes that follow from a panel's K.
struct Depth {
  int positions, step_bytes, table_bytes;
  int held_table_bytes;  // in shared memory

  Depth() = default;
  Depth(const OperandFormat& format, int64_t width, bool is_streamed, int table_parts = 1);

  int steps_in(int panel_bytes) const {
    return (panel_bytes - held_table_bytes) / (step_bytes + kConstantBytes);
  }

  Panel reserve(WorkspaceLayout& workspace, int steps, const std::vector<Layer>& layers) const;
};

/// Gives `scales` the reciprocal of each column's largest finite magnitude as its gains. So the
/// hidden channels are scaled by what they add to the output. The step comes before the pack.
Step column_gains(const Linear& layer, NormPacking& scales, WorkspaceLayout& workspace);

struct StageKernel {
  const Entry* entry;
  int warpgroups;
  int panel_bytes;

  template <class Params>
  void launch(const Params& params, const Call& call, bool overlaps) const {
    unsigned blocks = params.partition.blocks_per_part * params.partition.parts.divisor;
    entry->launch({blocks, unsigned(warpgroups * kWarpgroupThreads), 1, overlaps}, &params, call);
  }

  /// From `fewest`, more parts are worth a try while the tiles leave warpgroups idle.
  std::vector<int> parts_to_try(int64_t tiles, const Device& device, int fewest, int most) const;
};

}  // namespace cudakern::pairwise
