// The compile-time shape of a variant: its tile, its warpgroups and its CuTe layouts.
#pragma once

#include "core/driver.hpp"
#include "cute/tensor.hpp"
#include "sm90/params.hpp"

namespace cudakern::sm90 {

using Major = cute::GMMA::Major;

/// One operand's stages in shared memory: (Extent, TileK, Stage).
///
/// A stage is a run of chunks. A chunk is one swizzled row wide along the contiguous mode and
/// covers all of the other mode, which is the shape in which TMA writes a box.
template <class Element, Major kMajor, int kExtent, int kTileK, int kStages>
CUTE_HOST_DEVICE constexpr auto operand_layout() {
  using namespace cute;
  auto shape = Shape<Int<kExtent>, Int<kTileK>, Int<kStages>>{};
  auto k_first = Step<_2, _1, _3>{};
  if constexpr (kMajor == Major::K) {
    return tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, shape);
  } else if constexpr (chunk_width(kExtent) == 64) {
    return tile_to_shape(GMMA::Layout_MN_SW128_Atom<Element>{}, shape, k_first);
  } else if constexpr (chunk_width(kExtent) == 32) {
    return tile_to_shape(GMMA::Layout_MN_SW64_Atom<Element>{}, shape, k_first);
  } else {
    return tile_to_shape(GMMA::Layout_MN_SW32_Atom<Element>{}, shape, k_first);
  }
}

template <class Element_, class TileShape, Schedule kSchedule_, int kStages_>
struct Tiling {
  using Element = Element_;
  static constexpr Schedule kSchedule = kSchedule_;
  static constexpr int kStages = kStages_;
  static constexpr int kM = cute::size<0>(TileShape{});
  static constexpr int kN = cute::size<1>(TileShape{});
  static constexpr int kK = cute::size<2>(TileShape{});

  static constexpr int kConsumers = kSchedule == Schedule::solo ? 1 : 2;
  static constexpr int kConsumersPerTile = kSchedule == Schedule::coop ? 2 : 1;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  /// One wgmma from each of a tile's warpgroups covers this many rows.
  static constexpr int kPassRows = 64 * kConsumersPerTile;
  static constexpr int kPasses = kM / kPassRows;
  static constexpr bool kHasLayers = false;  // whether a cluster may have several

  static_assert(kM % kPassRows == 0, "each warpgroup takes whole 64-row wgmmas");
  static_assert(kN % 16 == 0 && kN <= 256, "one wgmma spans N, and stmatrix stores 16 columns");
  static_assert(kK * sizeof(Element) % 128 == 0 && kK <= 256 && kM <= 256,
                "a TMA box is 128 bytes by 256 rows");
  static_assert(kStages >= 2, "a stage is released only after the next one has arrived");

  template <Major kMajor>
  using LayoutA = decltype(operand_layout<Element, kMajor, kM, kK, kStages>());
  template <Major kMajor>
  using LayoutB = decltype(operand_layout<Element, kMajor, kN, kK, kStages>());

  template <Major kMajorA, Major kMajorB>
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<Element, Element, float, TileShape, kMajorA, kMajorB>(),
      cute::Layout<cute::Shape<cute::Int<kConsumersPerTile>, cute::_1, cute::_1>>{}));

  /// ((2 columns, 2 rows, N / 8), Pass, 1), for either order of the operands.
  using Accumulator = decltype(cute::partition_fragment_C(
      Mma<Major::K, Major::K>{}, cute::Shape<cute::Int<kM>, cute::Int<kN>>{}));
  static_assert(cute::size<2>(typename Accumulator::layout_type{}) == 1,
                "this N needs CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED");
};

}  // namespace cudakern::sm90
