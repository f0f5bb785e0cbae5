// The kernel parameters of the matmul family's policies for the Hopper skeleton.
#pragma once

#include "matmul/gemm.hpp"
#include "sm90/params.hpp"

namespace cudakern::matmul {

/// How a tensor-core variant multiplies and adds.
enum class Arithmetic {
  bf16,
  f16,
  i8,
  fp8,      // adds each stage's sum in fp32
  fp8fast,  // accumulates all of K in the tensor cores, which keep about 14 bits
  tf32,
  tf32x3  // fp32 as two TF32 terms, in three products; adds each stage's sum in fp32
};

constexpr int element_bytes(Arithmetic arithmetic) {
  return arithmetic <= Arithmetic::f16 ? 2 : arithmetic < Arithmetic::tf32 ? 1 : 4;
}

/// The number of terms that represent each value in a stage of B.
constexpr int terms(Arithmetic arithmetic) { return arithmetic == Arithmetic::tf32x3 ? 2 : 1; }

/// Whether a tile's columns can be half gate and half up.
constexpr bool can_gate(Arithmetic arithmetic, int tile_columns) {
  return element_bytes(arithmetic) > 1 && tile_columns % 64 == 0;
}

/// Whether a tile's warps can divide the transposition of a stage of B evenly.
constexpr bool can_transpose(Arithmetic arithmetic, int tile_columns) {
  return arithmetic == Arithmetic::tf32 && tile_columns % 128 == 0;
}

/// Whether a cluster's layers may divide K.
constexpr bool has_layers(Arithmetic arithmetic) { return element_bytes(arithmetic) == 2; }

/// A 16-bit tile may be narrowed in steps of 8 columns, since wgmma's time follows its width.
/// Its loads stay as they are, and those bound a small tile.
constexpr int kColumnStep = 8;
constexpr int fewest_columns(Arithmetic arithmetic, int tile_rows, int tile_columns) {
  bool is_large = tile_columns >= 96 && tile_rows * tile_columns >= 64 * 160;
  bool may_narrow = element_bytes(arithmetic) == 2 && is_large;
  return tile_columns - may_narrow * 3 * kColumnStep;
}

struct LoaderParams : sm90::LoaderParams {
  int tile_columns;  // of the output: fewer than the variant's if it is gated or narrowed
  bool is_gated;
  bool a_is_e5m2, b_is_e5m2;
  bool splits_terms;                 // B comes as fp32, and not as its terms
  sm90::TileLoad up_whole, up_last;  // the same boxes as b's
};

/// A bit for each part of a Fusion that is present, so that testing for one needs no load.
enum FusionFlags : uint32_t {
  kHasScales = 1,
  kHasBias = 2,
  kHasAlignedResidual = 4,  // its rows are whole, aligned runs of 16 bytes
  kHasOtherResidual = 8,
  kHasActivation = 16,
  kHasGate = 32,
  kHasAux = 64
};

/// An fp32 operand as the caller passed it, before packing.
struct RawOperand {
  const float* data;
  Strides strides;
};

struct RawProduct {
  RawOperand a, b, up;
  int n, k;
};

struct EpilogueParams : sm90::EpilogueParams {
  uint32_t flags;
  int tile_columns;
  /// In a narrowed launch, the number of columns of tiles before the last, and otherwise 0. TMA
  /// must clip those at their own width, so `narrow_map` has them as its outer batch mode.
  int narrow_tiles;
  CUtensorMap narrow_map, aux_maps[2];
  Fusion fusion;
  RawProduct raw;  // only tf32x3 reads it: see tf32_terms.cuh
};

using WgmmaParams = sm90::KernelParams<LoaderParams, sm90::SchedulerParams, EpilogueParams>;

struct GroupSchedulerParams {
  Groups groups;
  int count, length;  // the number of groups, and the length of the mode that they partition
  int rows, columns;  // in cluster-wide tiles; the rows count only if the groups partition K
  int k_tiles;        // only if they partition M
  int band_width;
};

struct GroupLoaderParams : sm90::LoaderParams {
  Groups::Mode mode;
};

struct GroupEpilogueParams : sm90::EpilogueParams {
  Groups::Mode mode;
  int groups;
};

using GroupedParams =
    sm90::KernelParams<GroupLoaderParams, GroupSchedulerParams, GroupEpilogueParams>;

}  // namespace cudakern::matmul
