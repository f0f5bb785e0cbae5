// The mainloops that pass A through registers. In fp32 that is either because it is M-major, which
// wgmma cannot read, or to split it into TF32 terms.
//
// A K-major stage has a swizzled line for each row. An M-major one has chunks of 32 rows, with such
// a line for each K. For a step of 8, a lane needs rows lane / 4 and 8 on, at lane % 4 and 4 on.
#pragma once

#include "cute/arch/copy_sm75.hpp"
#include "matmul/tf32_terms.cuh"
#include "matmul/tiling.cuh"

namespace cudakern::matmul {

/// A lane's registers of A for `kSteps` wgmmas along K: (4, Pass, Step).
template <class Tiling, int kSteps>
using OperandRegisters = decltype(cute::make_tensor<uint32_t>(
    cute::Shape<cute::_4, cute::Int<Tiling::kPasses>, cute::Int<kSteps>>{}));

/// The first of this warp's 16 rows in each pass.
template <class Tiling>
CUTLASS_DEVICE int warp_row(int consumer) {
  return consumer % Tiling::kConsumersPerTile * 64 + threadIdx.x / 32 % 4 * sm90::kWarpRows;
}

/// The mainloop for stages of four steps. Two sets of registers alternate, so that
/// `read(stage, first_step, registers)` fills one while the tensor cores read the other. `b` has
/// B's descriptors.
template <class Tiling, class Mma, class Descriptors, class Function, class Read>
CUTLASS_DEVICE void multiply_from_registers(Mma mma, const Descriptors& b, Function& mainloop,
                                            Read read) {
  using namespace cute;
  constexpr int kSteps = 4, kStepsPerBatch = Tiling::kPasses > 1 ? 1 : 2;
  mma.accumulate_ = GMMA::ScaleOut::Zero;
  mainloop(Int<1>{}, [&](int stage, int, bool, auto& accumulator) {
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kSteps; first += kStepsPerBatch) {
      if (first > 0) warpgroup_commit_batch(), warpgroup_wait<1>();
      OperandRegisters<Tiling, kStepsPerBatch> a;
      read(stage, first, a);
      warpgroup_fence_operand(a);
      warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < kStepsPerBatch; ++step) {
        gemm(mma, recast<typename Tiling::Element>(a)(_, _, step), b(_, _, first + step, stage),
             accumulator);
        mma.accumulate_ = GMMA::ScaleOut::One;
      }
    }
  });
}

template <class Tiling>
class RegisterOperand {
  using Element = typename Tiling::Element;
  static constexpr int kPasses = Tiling::kPasses, kSteps = 4, kLine = 32;
  static_assert(Tiling::kK == kLine, "a stage is one line deep");
  using Stages = Element[Tiling::kStages][Tiling::kM * kLine];

  template <int kCount>
  using Fragments = OperandRegisters<Tiling, kCount>;

 public:
  CUTLASS_DEVICE RegisterOperand(const Stages& stages, int consumer)
      : stages_(stages), lane_(threadIdx.x % 32), warp_row_(warp_row<Tiling>(consumer)) {}

  /// One TF32 product from an M-major A. `prepare(stage)` makes B K-major.
  template <class Descriptors, class Function, class Prepare>
  CUTLASS_DEVICE void with_one_product(const Descriptors& b, Function& mainloop,
                                       Prepare prepare) const {
    multiply_from_registers<Tiling>(make_mma(), b, mainloop, [&](int stage, int first, auto& a) {
      if (first == 0) prepare(stage);
      a = read_m_major<decltype(cute::size<2>(a))::value>(stage, first);
    });
  }

  /// The three products of tf32x3. B's stage has a line of high terms for each row, then one of low
  /// terms. A stage starts by adding the previous stage's result to the total, and
  /// Tiling::final_values() adds the last.
  template <class Descriptors, class Function>
  CUTLASS_DEVICE void with_three_products(bool k_major, const Descriptors& b,
                                          Function& mainloop) const {
    using namespace cute;
    auto mma = make_mma();
    mainloop(Int<1>{}, [&](int stage, int, bool, auto& accumulator) {
      Fragments<kSteps> raw = k_major ? read_k_major(stage) : read_m_major<kSteps>(stage, 0), high,
                        low;
      auto latest = accumulator(_, +kPasses, 0);
      warpgroup_wait<0>();
      warpgroup_fence_operand(latest), warpgroup_fence_operand(raw);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(raw); ++i) {
        Terms terms = Terms::of(raw(i));
        high(i) = terms.high, low(i) = terms.low;
      }
      Tiling::promote(accumulator, 0);
      warpgroup_fence_operand(accumulator), warpgroup_fence_operand(high),
          warpgroup_fence_operand(low);
      warpgroup_arrive();

      // The small products come first, while truncating the sum costs little.
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 3 * kSteps; ++i) {
        int product = i / kSteps, step = i % kSteps;
        gemm(mma, recast<Element>(product == 0 ? low : high)(_, 0, step),
             b(_, 0, (product == 1) * kSteps + step, stage), latest);
      }
    });
  }

 private:
  static CUTLASS_DEVICE auto make_mma() {
    using namespace cute;
    return make_tiled_mma(
        GMMA::rs_op_selector<Element, Element, float, cute::Shape<_64, Int<Tiling::kN>, _8>>());
  }

  CUTLASS_DEVICE const uint32_t* words(int stage) const {
    return reinterpret_cast<const uint32_t*>(stages_[stage]);
  }

  /// Odd lanes start at the later K, which lies in other banks.
  template <int kCount>
  CUTLASS_DEVICE Fragments<kCount> read_m_major(int stage, int first_step) const {
    int is_odd = lane_ % 2, k = lane_ % 4 + 4 * is_odd, m = warp_row_ + lane_ / 4;
    int own = (m / kLine * kLine + k) * kLine + (m % kLine ^ k * 4);
    Fragments<kCount> a;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kPasses * kCount; ++i) {
      int half = i % 2, pass = i / 2 % kPasses, step = i / 2 / kPasses;
      const uint32_t* lines =
          words(stage) + (pass * Tiling::kPassRows + (first_step + step) * 8) * kLine;
      uint32_t at_k = lines[own ^ 8 * half], across = lines[own ^ 8 * half ^ (4 * kLine + 16)];
      a(half, pass, step) = is_odd ? across : at_k,
                    a(2 + half, pass, step) = is_odd ? at_k : across;
    }
    return a;
  }

  /// ldmatrix gives each lane one word of each 16 bytes, whatever they hold.
  CUTLASS_DEVICE Fragments<kSteps> read_k_major(int stage) const {
    static_assert(kPasses == 1, "only the three products read this way");
    const uint32_t* line = words(stage) + (warp_row_ + lane_ % 16) * kLine;
    Fragments<kSteps> a;
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      auto* from =
          reinterpret_cast<const cute::uint128_t*>(line) + ((2 * step + lane_ / 16) ^ lane_ % 8);
      cute::SM75_U32x4_LDSM_N::copy(*from, a(0, 0, step), a(1, 0, step), a(2, 0, step),
                                    a(3, 0, step));
    }
    return a;
  }

  const Stages& stages_;
  int lane_, warp_row_;
};

}  // namespace cudakern::matmul
