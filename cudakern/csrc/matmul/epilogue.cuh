// Epilogue policy: applies the Fusion to a tile's accumulator in registers, and stores the result.
//
// Each part of the Fusion is a run-time choice, and one that is absent costs a branch. A warp is
// alone on its warp scheduler, so nothing hides its latency. Each part is therefore unrolled over
// the whole tile. In a loop over small pieces, the branches and fences would take longer than the
// arithmetic.
//
// A gated tile has the gate's columns and then up's, and its results take the gate's place.
#pragma once

#include "core/activation.cuh"
#include "core/channel_vector.cuh"
#include "core/prefetch.cuh"
#include "cutlass/arch/memory.h"
#include "matmul/tf32_terms.cuh"
#include "matmul/tiling.cuh"
#include "sm90/tile_store.cuh"

namespace cudakern::matmul {

/// The bias has the operands' type. With `kTakesAnyBias` it may have any, and 16-bit operands round
/// it.
template <class Tiling, int kBuffers, bool kTakesAnyBias = element_bytes(Tiling::kArithmetic) == 1>
class Epilogue : public sm90::TileStore<Tiling, kBuffers> {
  using Base = sm90::TileStore<Tiling, kBuffers>;
  using Values = typename Tiling::Values;
  using Base::lane_;
  static constexpr int kN = Tiling::kN, kPasses = Tiling::kPasses, kAccumulators = kPasses * kN / 2;
  static constexpr int kBytes = element_bytes(Tiling::kArithmetic);
  static constexpr bool kScales = kBytes == 1;  // 8-bit products fuse only scales and a bias
  static constexpr bool kCanGate = can_gate(Tiling::kArithmetic, kN);
  static constexpr bool kMayNarrow = fewest_columns(Tiling::kArithmetic, Tiling::kM, kN) < kN;
  using Element = std::conditional_t<kBytes == 2, typename Tiling::Element, float>;
  /// Each register holds 32 columns of a vector, one a lane, and by_column() shuffles them.
  static constexpr int kColumnRegisters = cute::ceil_div(kN, 32), kRowRegisters = 2 * kPasses;
  static constexpr int kBiasRegisters = cute::max(kColumnRegisters, kRowRegisters);
  /// See add_residual(). Larger tiles have no registers to spare for its shuffles.
  static constexpr int kAlignedRun = kBytes == 2 && kN % 32 == 0 && kAccumulators <= 128 ? 8 : 2;

 public:
  using Params = EpilogueParams;

  /// A warp's share of the bias and scales. It is loaded before the mainloop, to hide the latency.
  struct Fetched {
    Element bias[kBiasRegisters];
    float row_scale[kRowRegisters], column_scale[kColumnRegisters];
  };

  static CUTLASS_DEVICE void prefetch(const Params& params) {
    Base::prefetch(params);
    if (kMayNarrow && params.narrow_tiles) cute::prefetch_tma_descriptor(&params.narrow_map);
  }

  CUTLASS_DEVICE Epilogue(const Params& params, typename Base::Storage& storage, int warp)
      : Base(params, storage, warp),
        params_(params),
        fusion_(params.fusion),
        flags_(params.flags) {}

  CUTLASS_DEVICE Fetched fetch(const sm90::Work& work) const {
    this->make_lane_opaque();
    Fetched fetched{};
    sm90::Place place = place_of(work);
    if (kScales && has(kHasScales)) {
      fetch_vector<false>(place, fusion_.row_scale, true, fetched.row_scale);
      fetch_vector<false>(place, fusion_.column_scale, false, fetched.column_scale);
    }
    if (has(kHasBias))
      fetch_vector<kTakesAnyBias>(place, fusion_.bias, fusion_.bias_by_row, fetched.bias);
    if (!kScales && has(kHasAlignedResidual)) prefetch_residual(place);
    return fetched;
  }

  CUTLASS_DEVICE void store(const sm90::Work& work, typename Tiling::Accumulator& accumulator,
                            const Fetched& fetched) {
    this->make_lane_opaque();
    Values values = Tiling::final_values(accumulator);
    sm90::Place place = place_of(work);
    if constexpr (Tiling::kArithmetic == Arithmetic::tf32x3) unscale_terms(work, place, values);
    if (kScales && has(kHasScales)) scale(values, fetched);
    if (has(kHasBias)) {
      auto add = [](float& value, float bias) { value += bias; };
      fusion_.bias_by_row ? by_row(values, fetched.bias, add)
                          : by_column(values, fetched.bias, add);
    }
    if constexpr (kScales) {
      this->write(place, values, fusion_.out_dtype == DType::f16);
    } else if (!has(~kHasBias)) {
      // Skips the branches below, whose jumps miss the cache.
      this->write(clipped(place, work), values);
    } else {
      if (has(kHasAlignedResidual)) add_residual<kAlignedRun>(place, values);
      if (has(kHasOtherResidual)) add_residual<1>(place, values);
      is_gated() ? gate_and_write(place, values) : activate_and_write(clipped(place, work), values);
    }
    accumulator.restart();
  }

 private:
  CUTLASS_DEVICE bool has(uint32_t flags) const { return __builtin_expect(flags_ & flags, 0); }
  CUTLASS_DEVICE bool is_gated() const { return kCanGate && has(kHasGate); }

  CUTLASS_DEVICE sm90::Place place_of(const sm90::Work& work) const {
    return Base::place_of(work, kCanGate || kMayNarrow ? params_.tile_columns : kN);
  }

  /// The place for a store by TMA: see EpilogueParams::narrow_tiles.
  CUTLASS_DEVICE sm90::Place clipped(sm90::Place place, const sm90::Work& work) const {
    if (kMayNarrow && work.n < params_.narrow_tiles)
      place.map = &params_.narrow_map, place.column = 0, place.batch[1] = work.n;
    return place;
  }

  /// This lane's row number `r`, of two a pass.
  CUTLASS_DEVICE int row(const sm90::Place& place, int r) const {
    return Base::row(place, r / 2) + lane_ / 4 + r % 2 * 8;
  }

  /// Undoes the scaling of both operands' Terms, and recomputes each value that is not finite.
  CUTLASS_DEVICE void unscale_terms(const sm90::Work& work, const sm90::Place& place,
                                    Values& values) const {
    static_assert(kPasses == 1 && kAccumulators <= 64, "each sum has a bit");
    uint64_t pending = 0;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kAccumulators; ++i) {
      values(i) *= 1 / (Terms::kScale * Terms::kScale);
      if (!isfinite(values(i))) pending |= uint64_t{1} << i;
    }
    const RawProduct& raw = params_.raw;
    CUTLASS_PRAGMA_NO_UNROLL
    for (; __builtin_expect(pending != 0, false); pending &= pending - 1) {
      int index = __ffsll(pending) - 1, column = index / 4 * 8 + lane_ % 4 * 2 + index % 2;
      bool is_up = is_gated() && column >= kN / 2;
      int m = row(place, index / 2 % 2), n = place.column + column - is_up * (kN / 2);
      if (m >= params_.m || n >= raw.n) continue;
      int first = work.first_k_tile * Tiling::kK;
      float sum = exact_sum(raw.a, is_up ? raw.up : raw.b, m, n, work.batch, first,
                            min(raw.k, first + work.k_tiles * Tiling::kK));
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kAccumulators; ++i) values(i) = i == index ? sum : values(i);
    }
    __syncwarp();
  }

  template <bool kHasAnyType, class Value, int kCount>
  CUTLASS_DEVICE void fetch_vector(const sm90::Place& place, const ChannelVector& first,
                                   bool is_by_row, Value (&to)[kCount]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      bool is_up = is_gated() && 32 * i >= kN / 2;
      const ChannelVector& vector = is_up ? fusion_.up_bias : first;
      int index = is_by_row ? row(place, i) : place.column + 32 * i - is_up * (kN / 2) + lane_;
      if constexpr (kHasAnyType) {
        to[i] = Value(read(vector, min(index, (is_by_row ? params_.m : params_.n) - 1), 0.f));
      } else if (vector.data && index < (is_by_row ? params_.m : params_.n)) {
        to[i] = *reinterpret_cast<const Value*>(static_cast<const char*>(vector.data) +
                                                index * vector.stride);
      }
    }
  }

  template <class Value, class Apply>
  static CUTLASS_DEVICE void by_row(Values& values, const Value* vector, Apply apply) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < cute::size(values); ++i)
      apply(values(i), float(vector[i / (kN / 2) * 2 + i / 2 % 2]));
  }

  template <class Value, class Apply>
  CUTLASS_DEVICE void by_column(Values& values, const Value* vector, Apply apply) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kN / 4; ++i) {
      int group = i / 2, column = i % 2;
      int holder = group % 4 * 8 + lane_ % 4 * 2 + column;
      float own = __shfl_sync(~0u, float(vector[group / 4]), holder);
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < 2 * kPasses; ++r)
        apply(values(4 * group + r % 2 * 2 + column, r / 2, 0), own);
    }
  }

  CUTLASS_DEVICE void scale(Values& values, const Fetched& fetched) const {
    by_row(values, fetched.row_scale, [](float& value, float scale) {
      value =
          (std::is_integral_v<typename Tiling::Sum> ? float(__float_as_int(value)) : value) * scale;
    });
    by_column(values, fetched.column_scale, [](float& value, float scale) { value *= scale; });
  }

  CUTLASS_DEVICE const Element* residual_at(const sm90::Place& place, int m, int n) const {
    return static_cast<const Element*>(fusion_.residual) +
           fusion_.residual_strides.at(m, n, place.batch[0], place.batch[1]);
  }

  /// Prefetches the residual into L2. Each lane takes one of the warp's rows.
  CUTLASS_DEVICE void prefetch_residual(const sm90::Place& place) const {
    int m = Base::row(place, lane_ / 16) + lane_ % 16, columns = min(kN, params_.n - place.column);
    const Element* first = residual_at(place, m, place.column);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int column = 0; lane_ < 16 * kPasses && m < params_.m && column < columns;
         column += 64 / kBytes) {
      prefetch_line(first + column);
    }
  }

  /// Reads `kRun` columns at a time, with as many loads in flight as the spare registers hold.
  ///
  /// A lane's own columns come in pairs, and in 16 bits those would be half a sector. So runs of 8
  /// go to the four lanes of a row, which then exchange their pairs by shuffles.
  template <int kRun>
  CUTLASS_DEVICE void add_residual(const sm90::Place& place, Values& values) const {
    using Run = AlignedVector<Element, kRun>;
    constexpr int kRowLoads = kN / 4 / kRun, kLoads = 2 * kPasses * kRowLoads;
    constexpr int kSpare = kRun == 1 ? 4 : kAccumulators > 160 ? 12 : kAccumulators > 128 ? 16 : 64;
    constexpr int kBatch = kSpare / cute::ceil_div(sizeof(Run), 4);
    this->make_lane_opaque();
    int first_column = place.column + lane_ % 4 * cute::max(kRun, 2), columns;
    int64_t step = kRun == 1 ? fusion_.residual_strides.column : 1;
    const Element *origin = residual_at(place, row(place, 0), first_column), *from;
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kLoads; first += kBatch) {
      Run runs[kBatch] = {};
      auto for_each_load = [&](auto body) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = first; i < cute::min(first + kBatch, kLoads); ++i) {
          body(runs[i - first], i / kRowLoads, i % kRowLoads * kRun);
        }
      };
      // `own` counts this lane's values in row number `r`.
      for_each_load([&](Run& run, int r, int own) {
        if (own == 0) {
          from = origin + (r / 2 * Tiling::kPassRows + r % 2 * 8) * fusion_.residual_strides.row;
          columns = row(place, r) < params_.m ? params_.n - first_column : 0;
        }
        cutlass::arch::global_load<Run, sizeof(Run)>(run, from, own / 2 * 8 + own % 2 < columns);
        from += (kRun > 1 ? 4 * kRun : own % 2 ? 7 : 1) * step;
      });
      for_each_load([&](Run& run, int r, int own) {
        if constexpr (kRun == 8) transpose_pairs(run.words);
        CUTLASS_PRAGMA_UNROLL
        for (int j = own; j < own + kRun; ++j)
          values(j / 2 * 4 + r % 2 * 2 + j % 2, r / 2, 0) += run[j - own];
      });
      // Without this fence, the next loads would start early and spill registers.
      cute::warpgroup_fence_operand(values);
      __syncwarp();
    }
  }

  /// Transposes the 4 x 4 words that four lanes hold.
  CUTLASS_DEVICE void transpose_pairs(uint32_t (&words)[4]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      int bit = 1 + i / 2, low = i % 2 * (3 - bit);
      bool is_upper = lane_ & bit;
      uint32_t got = __shfl_xor_sync(~0u, is_upper ? words[low] : words[low + bit], bit);
      words[low] = is_upper ? got : words[low],
      words[low + bit] = is_upper ? words[low + bit] : got;
    }
  }

  CUTLASS_DEVICE sm90::Place aux_place(sm90::Place place, int index) const {
    place.map = &params_.aux_maps[index], place.out = fusion_.aux[index];
    return place;
  }

  /// Writes the values in the operands' type.
  template <class Part>
  CUTLASS_DEVICE void write_as_operand_type(const sm90::Place& place, const Part& values) {
    this->template write<false>(place, values);
  }

  CUTLASS_DEVICE void activate_and_write(const sm90::Place& place, Values& values) {
    if (has(kHasAux)) write_as_operand_type(aux_place(place, 0), values);
    if (has(kHasActivation)) activate(values);
    write_as_operand_type(place, values);
  }

  CUTLASS_DEVICE void gate_and_write(const sm90::Place& place, Values& values) {
    using namespace cute;
    if constexpr (kCanGate) {
      Layout<cute::Shape<Int<kN / 4>, Int<kPasses>, _1>, Stride<_1, Int<kN / 2>, _0>> half;
      auto gate = make_tensor(values.data(), half), up = make_tensor(values.data() + kN / 4, half);
      if (has(kHasAux))
        write_as_operand_type(aux_place(place, 0), gate),
            write_as_operand_type(aux_place(place, 1), up);
      warpgroup_fence_operand(values);  // keeps the products from starting early and spilling
      if (has(kHasActivation)) activate(gate);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(gate); ++i)
        asm volatile("mul.f32 %0, %0, %1;" : "+f"(gate(i)) : "f"(up(i)));
      write_as_operand_type(place, gate);
    }
  }

  template <class Part>
  CUTLASS_DEVICE void activate(Part& values) const {
    const Activation& activation = fusion_.activation;
    constexpr int kCount = decltype(cute::size(values))::value;
    auto for_each = [&](auto apply) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i) apply(values(i));
    };
    if (activation.is_clamp()) {
      for_each([&](float& x) {
        asm("max.NaN.f32 %0, %0, 0.0; min.NaN.f32 %0, %0, %1;" : "+&f"(x) : "f"(activation.high));
      });
    } else if constexpr (Tiling::kArithmetic == Arithmetic::tf32x3) {
      activate_exactly(values);
    } else if (activation.kind == Activation::hardswish) {
      for_each([](float& x) { x *= hard_gate(x); });
    } else if (activation.kind == Activation::silu || activation.kind == Activation::quick_gelu) {
      for_each([&](float& x) { x *= fast_logistic(x * activation.exponent[0]); });
    } else if (activation.kind == Activation::sigmoid) {
      for_each([&](float& x) { x = fast_logistic(x * activation.exponent[0]); });
    } else if (activation.kind == Activation::gelu) {
      for_each([](float& x) { x *= fast_normal_gate(x); });
    } else {
      for_each([&](float& x) { x *= fast_gate(activation, x); });
    }
  }

  /// The exact activations are long, so the code is unrolled for only kBatch values, and the array
  /// is rotated through them.
  template <class Part>
  CUTLASS_DEVICE void activate_exactly(Part& values) const {
    constexpr int kCount = decltype(cute::size(values))::value, kBatch = 8;
    Activation::Kind kind = fusion_.activation.kind;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int batch = 0; batch < kCount / kBatch; ++batch) {
      float done[kBatch];
      auto apply = [&](Activation::Kind known) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          float gate =
              Gate<float>::at(known, values(i), [](float power) { return expf(power); }).value;
          done[i] = kind == Activation::sigmoid ? gate : gate * values(i);
        }
      };
      auto logistic = kind == Activation::quick_gelu ? Activation::quick_gelu : Activation::silu;
      kind == Activation::gelu        ? apply(Activation::gelu)
      : kind == Activation::gelu_tanh ? apply(Activation::gelu_tanh)
      : kind == Activation::hardswish ? apply(Activation::hardswish)
                                      : apply(logistic);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; ++i)
        values(i) = i + kBatch < kCount ? values(i + kBatch) : done[i + kBatch - kCount];
    }
  }

  const Params& params_;
  const Fusion& fusion_;
  uint32_t flags_;
};

}  // namespace cudakern::matmul
