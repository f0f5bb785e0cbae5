// Instantiates the Hopper skeleton as a 16-bit GEMM whose A is float32, such as a weight under
// autocast. TMA loads A as it is, and the consumers round it on its way into wgmma's registers.
//
// A stage of A is a run of chunks, whose swizzled lines hold 32 values. A K-major chunk has a line
// for each row, and an M-major one a line for each K. For a step of 16, a lane needs rows lane / 4
// and 8 on, and in each the pairs at lane % 4 * 2 and 8 on.
#pragma once

#include "core/pairs.cuh"
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

template <class Tiling>
class RoundingLoader : public sm90::TiledLoader<Tiling> {
  using Base = sm90::TiledLoader<Tiling>;
  using Element = typename Tiling::Element;
  using Major = sm90::Major;
  static constexpr int kLine = 32, kStep = 16;
  static_assert(Tiling::kK == 4 * kStep && Tiling::kPasses == 1, "two batches of two steps");

  struct FloatTiling : Tiling {
    using Element = float;
  };
  struct FloatLoader : sm90::TiledLoader<FloatTiling> {
    using A = typename sm90::TiledLoader<FloatTiling>::template Operand<Tiling::kM, 1>;
  };

 public:
  using Params = LoaderParams;

  struct Stages {
    alignas(1024) float a[Tiling::kStages][Tiling::kM * Tiling::kK];
    alignas(1024) Element b[Tiling::kStages][Tiling::kN * Tiling::kK];
  };

  template <class Function>
  static CUTLASS_DEVICE void with_mainloop(const Params& params, Stages& stages, int consumer,
                                           Function&& mainloop) {
    if (params.a.k_major) {
      params.b.k_major ? with_majors<Major::K, Major::K>(stages, consumer, mainloop)
                       : with_majors<Major::K, Major::MN>(stages, consumer, mainloop);
    } else {
      params.b.k_major ? with_majors<Major::MN, Major::K>(stages, consumer, mainloop)
                       : with_majors<Major::MN, Major::MN>(stages, consumer, mainloop);
    }
  }

  CUTLASS_DEVICE RoundingLoader(const Params& params, const sm90::Work& work, sm90::Cluster cluster,
                                sm90::ClusterCoord coord)
      : Base(params, work, cluster, coord),
        floats_(params.a, work, work.m, Tiling::kM, coord.n, coord.row_mask(cluster)) {}

  template <class Acquire>
  CUTLASS_DEVICE void load(int, Stages& stages, Acquire&& acquire) const {
    const sm90::Work& work = this->work_;
    int bytes = floats_.boxes->bytes + this->b_.boxes->bytes;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int k = work.first_k_tile; k < work.first_k_tile + work.k_tiles; ++k) {
      auto [stage, full] = acquire(bytes);
      floats_.load(k * Tiling::kK, stages.a[stage], full);
      this->b_.load(k * Tiling::kK, stages.b[stage], full);
    }
  }

 private:
  template <Major kMajorA, Major kMajorB, class Function>
  static CUTLASS_DEVICE void with_majors(Stages& stages, int consumer, Function& mainloop) {
    using namespace cute;
    using Atom = cute::Shape<_64, Int<Tiling::kN>, Int<kStep>>;
    auto mma =
        make_tiled_mma(GMMA::rs_op_selector<Element, Element, float, Atom, Major::K, kMajorB>());
    auto slice = mma.get_slice(0);
    auto b = slice.make_fragment_B(slice.partition_B(
        make_tensor(make_smem_ptr(stages.b[0]), typename Tiling::template LayoutB<kMajorB>{})));
    int lane = threadIdx.x % 32, row = warp_row<Tiling>(consumer) + lane / 4;
    // Neighbouring K-major rows would read the same banks, so odd ones take their steps in reverse.
    bool is_reversed = kMajorA == Major::K && row % 2;
    multiply_from_registers<Tiling>(mma, b, mainloop, [&](int stage, int first_step, auto& a) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        auto at_step = [&](int step) {
          int eights = (first_step + step) * kStep + i / 2 * 8;
          float2 pair = read<kMajorA>(stages.a[stage], row + i % 2 * 8, eights, lane % 4 * 2);
          return round_pair<Element>(pair.x, pair.y);
        };
        uint32_t first = at_step(is_reversed), second = at_step(!is_reversed);
        a(i, 0, 0) = is_reversed ? second : first, a(i, 0, 1) = is_reversed ? first : second;
      }
    });
  }

  /// Row `m` at K = `eights` + `rest`, and at the next K. `rest` is even and under 8.
  template <Major kMajor>
  static CUTLASS_DEVICE float2 read(const float* stage, unsigned m, unsigned eights,
                                    unsigned rest) {
    if constexpr (kMajor == Major::K) {
      const float* line = stage + (eights / kLine * Tiling::kM + m) * kLine;
      return *reinterpret_cast<const float2*>(line + (eights % kLine ^ rest ^ m % 8 * 4));
    } else {
      const float* line = stage + (m / kLine * Tiling::kK + eights + rest) * kLine;
      unsigned column = m % kLine ^ rest * 4;
      return {line[column], line[kLine + (column ^ 4)]};
    }
  }

  typename FloatLoader::A floats_;
};

template <class Tiling, int kStoreBuffers>
struct Rounding : Wgmma<Tiling, kStoreBuffers> {
  using Loader = RoundingLoader<Tiling>;
  using Epilogue = matmul::Epilogue<Tiling, kStoreBuffers, /*kTakesAnyBias=*/true>;
  using Planner = RoundingKernel;
};

}  // namespace cudakern::matmul
