// Epilogue policy: the Fusion, and the store.
//
// Each part is a run-time choice, and one that is absent costs a branch. Scales, bias and residual
// are applied to the whole tile in place. The rest goes a piece at a time through one copy of its
// code, since fetching a copy for each piece would take longer than running it. A gated tile has
// the gate's columns and then up's.
#pragma once

#include "core/activation.cuh"
#include "core/channel_vector.cuh"
#include "cutlass/arch/memory.h"
#include "matmul/tiling.cuh"
#include "sm90/tile_store.cuh"

namespace cudakern::matmul {

template <class Tiling, int kBuffers>
class Epilogue : public sm90::TileStore<Tiling, kBuffers> {
  using Base = sm90::TileStore<Tiling, kBuffers>;
  using Values = typename Tiling::Values;
  using Base::lane_;
  static constexpr int kN = Tiling::kN, kPasses = Tiling::kPasses, kAccumulators = kPasses * kN / 2;
  static constexpr int kBytes = element_bytes(Tiling::kArithmetic);
  static constexpr bool kScales = kBytes == 1;  // and has nothing else but a bias
  static constexpr bool kCanGate = can_gate(Tiling::kArithmetic, kN);
  using Element = std::conditional_t<kBytes == 2, typename Tiling::Element, float>;
  /// By column, the lanes hold 32 columns a register and trade them later.
  static constexpr int kColumnRegisters = cute::ceil_div(kN, 32), kRowRegisters = 2 * kPasses;
  static constexpr int kBiasRegisters = cute::max(kColumnRegisters, kRowRegisters);

 public:
  using Params = EpilogueParams;

  /// A warp's share of the vectors. It is loaded before the main loop, which hides the latency.
  struct Fetched {
    Element bias[kBiasRegisters];
    float row_scale[kRowRegisters], column_scale[kColumnRegisters];
  };

  CUTLASS_DEVICE Epilogue(const Params& params, typename Base::Storage& storage, int warp)
      : Base(params, storage, warp), params_(params), fusion_(params.fusion) {}

  CUTLASS_DEVICE Fetched fetch(const sm90::Work& work) const {
    this->forget_lane();
    Fetched fetched{};
    sm90::Place place = place_of(work);
    if (kScales && fusion_.row_scale.data) {
      fetch_vector<false>(place, fusion_.row_scale, true, fetched.row_scale);
      fetch_vector<false>(place, fusion_.column_scale, false, fetched.column_scale);
    }
    if (has_bias()) fetch_vector<kScales>(place, fusion_.bias, fusion_.bias_by_row, fetched.bias);
    if (!kScales && params_.residual_is_paired) prefetch_residual(place);
    return fetched;
  }

  CUTLASS_DEVICE void store(const sm90::Work& work, typename Tiling::Accumulator& sums,
                            const Fetched& fetched) {
    this->forget_lane();
    Values values = Tiling::settle(sums);
    sm90::Place place = place_of(work);
    if (kScales && fusion_.row_scale.data) scale(values, fetched);
    if (has_bias()) {
      auto add = [](float& value, float bias) { value += bias; };
      fusion_.bias_by_row ? by_row(values, fetched.bias, add)
                          : by_column(values, fetched.bias, add);
    }
    if constexpr (kScales) {
      this->write(place, values, fusion_.out_dtype == DType::f16);
    } else {
      if (params_.residual_is_paired) add_residual<2>(place, values);
      params_.goes_by_pieces ? finish_by_pieces(place, values) : this->write(place, values);
    }
    sums.restart();
  }

 private:
  CUTLASS_DEVICE bool is_gated() const { return kCanGate && fusion_.is_gated; }
  CUTLASS_DEVICE bool has_bias() const {
    return fusion_.bias.data || (kCanGate && fusion_.up_bias.data);
  }

  CUTLASS_DEVICE sm90::Place place_of(const sm90::Work& work) const {
    return Base::place_of(work, is_gated() ? kN / 2 : kN);
  }

  /// This lane's row number `r`, of two a pass.
  CUTLASS_DEVICE int row(const sm90::Place& place, int r) const {
    return Base::row(place, r / 2) + lane_ / 4 + r % 2 * 8;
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
        to[i] = read(vector, min(index, (is_by_row ? params_.m : params_.n) - 1), 0.f);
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

  /// Into L2. A lane takes one of the warp's rows.
  CUTLASS_DEVICE void prefetch_residual(const sm90::Place& place) const {
    int m = Base::row(place, lane_ / 16 % kPasses) + lane_ % 16;
    const Element* first = residual_at(place, m, place.column);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int column = 0; m < params_.m && column < min(kN, params_.n - place.column);
         column += 128 / kBytes) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(first + column));
    }
  }

  /// Reads `kRun` columns at a time, with as many loads in flight as the spare registers hold.
  template <int kRun, class Part>
  CUTLASS_DEVICE void add_residual(const sm90::Place& place, Part& values) const {
    using Run = Bundle<Element, kRun>;
    constexpr int kRowLoads = sm90::kColumnsOf<Part> / 4 / kRun,
                  kLoads = 2 * sm90::kPassesOf<Part> * kRowLoads;
    constexpr int kSpare = kRun == 1 ? 4 : kAccumulators > 160 ? 12 : kAccumulators > 128 ? 24 : 64;
    constexpr int kBatch = kSpare / cute::ceil_div(sizeof(Run), 4);
    this->forget_lane();
    int first_column = place.column + lane_ % 4 * 2, columns;
    int64_t step = kRun == 1 ? fusion_.residual_strides.column : 1;
    const Element *origin = residual_at(place, row(place, 0), first_column), *from;
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kLoads; first += kBatch) {
      Run runs[kBatch] = {};
      auto for_each_load = [&](auto body) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = first; i < cute::min(first + kBatch, kLoads); ++i) {
          int own = i % kRowLoads * kRun;  // of this lane's values in the row
          body(runs[i - first], i / kRowLoads, own / 2 * 8 + own % 2);
        }
      };
      for_each_load([&](Run& run, int r, int column) {
        if (column == 0) {
          from = origin + (r / 2 * Tiling::kPassRows + r % 2 * 8) * fusion_.residual_strides.row;
          columns = row(place, r) < params_.m ? params_.n - first_column : 0;
        }
        cutlass::arch::global_load<Run, sizeof(Run)>(run, from + column * step, column < columns);
      });
      for_each_load([&](Run& run, int r, int column) {
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kRun; ++j)
          values(column / 8 * 4 + r % 2 * 2 + column % 2 + j, r / 2, 0) += run[j];
      });
      cute::warpgroup_fence_operand(values);  // or the next loads would start early, and spill
    }
  }

  static constexpr int kPiece = piece_width(kN) / 2, kPiecesPerPass = kN / 2 / kPiece;
  using Piece =
      decltype(cute::make_tensor<float>(cute::Shape<cute::Int<kPiece>, cute::_1, cute::_1>{}));

  /// One sweep for each tensor that is kept, and one for the result.
  CUTLASS_DEVICE void finish_by_pieces(const sm90::Place& tile, const Values& values) {
    constexpr int kUp = kPiecesPerPass / 2;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int kept = fusion_.kept[0] ? is_gated() : -1; kept >= -1; --kept) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = 0; index < kPasses * kPiecesPerPass; ++index) {
        int pass = unsigned(index) / kPiecesPerPass, along = unsigned(index) % kPiecesPerPass;
        if (is_gated() && along >= kUp) continue;
        sm90::Place place = tile;
        place.row += pass * Tiling::kPassRows, place.column += along * 2 * kPiece;
        if (kept >= 0) place.map = &params_.kept_maps[kept], place.out = fusion_.kept[kept];

        // Plain arithmetic would turn the branches into a selection among all the pieces.
        Piece piece;
        with_piece(values, kept == 1 ? index + kUp : index, [&](int i, float value) {
          asm volatile("mov.f32 %0, %1;" : "=f"(piece(i)) : "f"(value));
        });
        if (fusion_.residual && !params_.residual_is_paired) add_residual<1>(place, piece);
        if (kept < 0) activate(piece);
        if (kept < 0 && is_gated()) {
          with_piece(values, index + kUp, [&](int i, float up) {
            asm volatile("mul.f32 %0, %0, %1;" : "+f"(piece(i)) : "f"(up));
          });
        }
        this->write(place, piece);
      }
    }
  }

  CUTLASS_DEVICE void activate(Piece& piece) const {
    const Activation& activation = fusion_.activation;
    if (!activation.is_curved()) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPiece; ++i) {
        asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;"
            : "+&f"(piece(i))
            : "f"(activation.low), "f"(activation.high));
      }
    } else if constexpr (Tiling::kArithmetic == Arithmetic::tf32x3) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPiece; ++i) {
        float gate = Gate<float>::at(activation.kind, piece(i), [](float power) {
                       return expf(power);
                     }).value;
        piece(i) = activation.kind == Activation::sigmoid ? gate : gate * piece(i);
      }
    } else {
      bend_quickly<kPiece>(activation, piece.data());
    }
  }

  /// Registers have no run-time index, so this branches to the piece's own.
  template <int kFirst = 0, int kEnd = kPasses * kPiecesPerPass, class Body>
  static CUTLASS_DEVICE void with_piece(const Values& values, int index, Body body) {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      index < kMiddle ? with_piece<kFirst, kMiddle>(values, index, body)
                      : with_piece<kMiddle, kEnd>(values, index, body);
    } else {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPiece; ++i) body(i, values(kFirst * kPiece + i));
    }
  }

  const Params& params_;
  const Fusion& fusion_;
};

}  // namespace cudakern::matmul
