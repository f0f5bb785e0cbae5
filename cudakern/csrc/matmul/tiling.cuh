// Extends the Hopper skeleton's Tiling with the element and accumulator types of each Arithmetic.
#pragma once

#include "matmul/elements.cuh"
#include "matmul/params.hpp"
#include "sm90/tiling.cuh"

namespace cudakern::matmul {

/// A stage's elements. Any 8-bit type would do for the layouts, and wgmma is told what they are.
template <Arithmetic kArithmetic>
using Stored = std::conditional_t<
    element_bytes(kArithmetic) == 2, std::conditional_t<kArithmetic == Arithmetic::f16, f16, bf16>,
    std::conditional_t<element_bytes(kArithmetic) == 1, e4m3, cutlass::tfloat32_t>>;

template <Arithmetic kArithmetic_, class TileShape, sm90::Schedule kSchedule, int kStages>
struct Tiling : sm90::Tiling<Stored<kArithmetic_>, TileShape, kSchedule, kStages> {
  using Base = sm90::Tiling<Stored<kArithmetic_>, TileShape, kSchedule, kStages>;
  static constexpr Arithmetic kArithmetic = kArithmetic_;
  /// Tensor cores truncate as they accumulate. With promotion they accumulate only one stage, in an
  /// extra pass of the accumulator, which is then added to the total in fp32.
  static constexpr bool kPromotes =
      kArithmetic == Arithmetic::fp8 || kArithmetic == Arithmetic::tf32x3;
  static constexpr bool kCarries = kArithmetic == Arithmetic::tf32x3;
  static_assert(!kCarries || Base::kPasses == 1, "the remainder must return to its own pass");
  static constexpr bool kHasLayers = has_layers(kArithmetic);
  using Sum = std::conditional_t<kArithmetic == Arithmetic::i8, int32_t, float>;

  template <class Type, int kPasses>
  using Fragment = decltype(cute::make_tensor<Type>(cute::replace<1>(
      cute::shape(typename Base::Accumulator::layout_type{}), cute::Int<kPasses>{})));
  struct Accumulator : Fragment<Sum, Base::kPasses + kPromotes> {
    CUTLASS_DEVICE Accumulator() { restart(); }

    /// With promotion, a tile starts from zeros. Otherwise its first wgmma ignores what is there,
    /// and the compiler must be told so, or it keeps the old accumulator beside the epilogue's
    /// values.
    CUTLASS_DEVICE void restart() {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < (Base::kPasses + kPromotes) * Base::kN / 2; ++i) {
        if constexpr (kPromotes) {
          (*this)(i) = 0;
        } else if constexpr (std::is_integral_v<Sum>) {
          asm volatile("" : "=r"((*this)(i)));
        } else {
          asm volatile("" : "=f"((*this)(i)));
        }
      }
    }
  };
  using Values = Fragment<float, Base::kPasses>;

  template <sm90::Major kMajor>
  using LayoutB = decltype(sm90::operand_layout<Stored<kArithmetic>, kMajor, Base::kN,
                                                Base::kK * terms(kArithmetic), kStages>());

  template <class A, class B>
  using KMajorMma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<A, B, Sum, TileShape>(),
      cute::Layout<cute::Shape<cute::Int<Base::kConsumersPerTile>, cute::_1, cute::_1>>{}));

  /// Adds the tensor cores' latest sum to a pass.
  ///
  /// In fp32, what that addition rounds away is left for their next sum to start from (Kahan's
  /// summation), so the error does not grow with K.
  static CUTLASS_DEVICE void promote(Accumulator& accumulator, int pass) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Base::kN / 2; ++i) {
      float &total = accumulator(i, pass, 0), &latest = accumulator(i, +Base::kPasses, 0);
      // Negated, so that this is not the sum below, which can then stay in its register.
      float taken = (-total - latest) + total;
      total += latest;
      if constexpr (kCarries) latest += taken;
    }
  }

  /// The accumulator's values after the mainloop. Integers are returned in a float's bits.
  static CUTLASS_DEVICE Values final_values(Accumulator& accumulator) {
    if constexpr (kPromotes) promote(accumulator, Base::kPasses - 1);
    Values values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < cute::size(values); ++i) {
      if constexpr (std::is_integral_v<Sum>) {
        values(i) = __int_as_float(accumulator(i));
      } else {
        values(i) = accumulator(i);
      }
    }
    return values;
  }
};

}  // namespace cudakern::matmul
