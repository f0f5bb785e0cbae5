// Hands a tile's sums to an epilogue as runs of 8 neighbouring columns.
//
// The atom leaves a thread pairs of columns. So each warp passes its sums through a slab of shared
// memory, 16 rows at a time. A thread keeps the same columns throughout, and the loops are not
// unrolled, so an epilogue may be long.
#pragma once

#include "core/activation.cuh"
#include "sm80/multistage.cuh"

namespace cudakern::sm80 {

constexpr int kRun = 8;

/// A run in memory, as it is loaded and stored: in one vector, or two.
template <class Element>
struct Run {
  static constexpr int kWidth = kVectorBytes / sizeof(Element);
  using Part = Bundle<Element, kWidth>;
  Part parts[kRun / kWidth];

  /// Those of the vectors that start within the first `count` elements; zeros for the others.
  static CUTE_DEVICE Run load(const Element* from, int count) {
    Run run{};
    CUTE_UNROLL
    for (int i = 0; i < kRun; i += kWidth) {
      if (i < count) run.parts[i / kWidth] = Part::load(from + i);
    }
    return run;
  }

  static CUTE_DEVICE Run round(const float (&values)[kRun]) {
    Run run;
    CUTE_UNROLL
    for (int i = 0; i < kRun; i += kWidth) {
      run.parts[i / kWidth] = Part::round(reinterpret_cast<const float (&)[kWidth]>(values[i]));
    }
    return run;
  }

  CUTE_DEVICE void store(Element* to, int count) const {
    CUTE_UNROLL
    for (int i = 0; i < kRun; i += kWidth) {
      if (i < count) parts[i / kWidth].store(to + i);
    }
  }

  CUTE_DEVICE float operator[](int i) const { return parts[i / kWidth][i % kWidth]; }
};

CUTE_DEVICE void activate(const Activation& activation, float (&values)[kRun]) {
  if (activation.is_curved()) bend_quickly<kRun>(activation, values);
  if (!activation.is_clamp()) return;
  CUTE_UNROLL
  for (float& value : values) value = clamp(activation, value);
}

template <class Tiling>
class Runs {
  using Sum = typename Tiling::Sum;
  static constexpr int kLanes = Tiling::kWarpN / kRun;  // that share a row
  static constexpr int kPassRows = 32 / kLanes, kPasses = 16 / kPassRows;
  static constexpr int kPitch = Tiling::kWarpN + 8;  // 4 rows of pairs then fill the banks
  static_assert(Tiling::kThreads / 2 * kPitch * sizeof(Sum) <= Tiling::kSharedBytes,
                "the slabs fit where the stages were");

  template <int kCount>
  struct alignas(4 * kCount) Sums {
    Sum values[kCount];
  };

 public:
  /// In the tile, of this thread's runs.
  static CUTE_DEVICE int column() { return Tiling::warp_column() + threadIdx.x % kLanes * kRun; }

  /// Calls `finish(row, sums, fetch(row))` for each of this thread's runs. The warp's lanes call it
  /// together. Several runs' fetches come first, so that their loads are in flight together.
  template <class Fetch, class Finish>
  static CUTE_DEVICE void visit(const typename Tiling::Accumulator& sums, Fetch fetch,
                                Finish finish) {
    int lane = threadIdx.x % 32;
    Sum* slab = reinterpret_cast<Sum*>(shared_memory()) + threadIdx.x / 32 * 16 * kPitch;
    CUTE_NO_UNROLL
    for (int block = 0; block < Tiling::kWarpM / 16; ++block) {
      int first_row = Tiling::warp_row() + 16 * block + lane / kLanes;
      decltype(fetch(0)) fetched[kPasses];
      CUTE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass)
        fetched[pass] = fetch(first_row + pass * kPassRows);

      __syncwarp();  // the slab has been read
      CUTE_UNROLL
      for (int i = 0; i < Tiling::kWarpM / 16; ++i) {
        if (i == block) write(sums[i], slab + lane / 4 * kPitch + lane % 4 * 2);
      }
      __syncwarp();

      CUTE_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        auto* from = reinterpret_cast<const Sums<4>*>(
            slab + (pass * kPassRows + lane / kLanes) * kPitch + lane % kLanes * kRun);
        Sums<4> halves[] = {from[0], from[1]};
        Sum run[kRun];
        CUTE_UNROLL
        for (int i = 0; i < kRun; ++i) run[i] = halves[i / 4].values[i % 4];
        finish(first_row + pass * kPassRows, run, fetched[0]);
        CUTE_UNROLL  // an index would put them in memory
            for (int i = 1; i < kPasses; ++i) fetched[i - 1] = fetched[i];
      }
    }
  }

  /// Stores the sums as they are, into a matrix that starts at the tile. Its rows are whole
  /// vectors.
  static CUTE_DEVICE void store(const typename Tiling::Accumulator& sums, float* tile,
                                int64_t pitch, int rows, int columns) {
    visit(
        sums, [](int) { return 0; },
        [&](int row, const float (&run)[kRun], int) {
          if (row >= rows) return;
          Run<float>::round(run).store(tile + row * pitch + column(), columns - column());
        });
  }

 private:
  static CUTE_DEVICE void write(const Sum (&blocks)[Tiling::kWarpN / 16][8], Sum* to) {
    CUTE_UNROLL
    for (int i = 0; i < Tiling::kWarpN / 4; ++i) {
      const Sum* pair = &blocks[i / 4][i % 4 * 2];
      *reinterpret_cast<Sums<2>*>(to + i % 2 * 8 * kPitch + i / 2 * 8) = {pair[0], pair[1]};
    }
  }
};

}  // namespace cudakern::sm80
