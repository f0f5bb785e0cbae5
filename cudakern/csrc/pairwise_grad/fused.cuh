// The first phase of pairwise/backward.cuh for the transition and the attention layer. With D the
// masked dy times the last layer's weights:
//
//   hidden = activation(gate) * value      value_grad = D activation(gate)
//                                          gate_grad = D value activation'(gate)
//
// A launch may leave out either phase.
#pragma once

#include "core/activation.cuh"
#include "pairwise/backward.cuh"
#include "pairwise_grad/fused.hpp"

namespace cudakern::pairwise_grad {

template <class Math, int kWidth, int kWarpgroups, int kStages>
class LayerBackward : public TileBackward<Math, kWidth, kWarpgroups, kStages, FusedParams> {
  using Base = TileBackward<Math, kWidth, kWarpgroups, kStages, FusedParams>;
  using Base::grid, Base::kSlabs, Base::p_;
  using typename Base::Rows;

 public:
  using Base::Base;

  CUTLASS_DEVICE void run() const {
    prefetch_pairs(p_.dy, grid(), this->coord()), prefetch_pairs(p_.values, grid(), this->coord());
    Slabs<kSlabs> x = this->template load<kSlabs>(p_.x);
    Normaliser normaliser = this->normalise_and_store(x, p_.x, p_.eps, p_.z);
    this->park(normaliser);
    if (p_.chunks) {
      Rows z(x, normaliser.has_tiny_variance, NormTable(this->ring_.weights.table()), NoOp{});
      Rows dy = rows_of_dy();
      this->store_ones(p_.hidden);
      if (p_.form == Form::gated) {
        differentiate<Form::gated>(z, dy);
      } else if (p_.form == Form::clamped) {
        differentiate<Form::clamped>(z, dy);
      } else {
        prefetch_pairs(p_.x, grid(), this->next_coord());
        differentiate<Form::values>(z, dy);
        return clear_padding();
      }
    }
    prefetch_pairs(p_.x, grid(), this->next_coord());
    this->write_dx();
  }

 private:
  /// In the place of a NormTable. In fp16, the weights were packed for channels of this scale.
  struct NoNorm {
    template <bool>
    CUTLASS_DEVICE void apply(int, Fragment& values) const {
      CUTLASS_PRAGMA_UNROLL
      for (float& each : values) each *= Math::kIsScaled ? 1 << Scale::kChannelExponent : 1;
    }
  };

  CUTLASS_DEVICE Rows rows_of_dy() const {
    PerPair masks = this->masks();
    Slabs<kSlabs> dy;
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab % 2 == 0)
        reinterpret_cast<Slabs<2>&>(dy[slab]) = this->template load<2>(p_.dy, slab);
      auto& own = reinterpret_cast<Slabs<1>&>(dy[slab]);
      apply_dropout<typename Math::Element>(p_.dropout, grid(), this->coord(), slab, own);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kVec2s; ++i) dy[slab][i] *= masks[i / 2 % 2];
      if (p_.masked_dy.rows.data) this->store_slab(p_.masked_dy.rows, slab, dy[slab]);
    }
    return {dy, /*may_be_small=*/true, NoNorm{}, NoOp{}};
  }

  template <Form kForm>
  CUTLASS_DEVICE void differentiate(Rows& z, Rows& dy) const {
    Base::template with_storage<false>(p_.gate_grads, [&](auto access) {
      using Access = decltype(access);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int chunk = 0; chunk < p_.chunks; ++chunk) {
        Fragment upstream = this->project(dy), first;
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          int group = 2 * chunk + half;
          typename Access::Bits bits[2];
          if constexpr (kForm == Form::values) {
            PairPointers values(p_.values, grid(), this->coord());
            for (int i : {0, 1}) bits[i] = Access::fetch(values, i, group);
          }
          if (kForm == Form::gated || half == 0) first = this->project(z);
          Groups gates = groups_of(first, kForm == Form::gated ? 0 : half);
          Groups values = groups_of(first, 1), grads = groups_of(upstream, half);
          if constexpr (kForm == Form::values)
            values = {Access::widen(bits[0]), Access::widen(bits[1])};
          for_each_in_groups([&](int second, int i) {
            differentiate<kForm>(gates[second][i], values[second][i], grads[second][i]);
          });
          this->store(access, p_.gate_grads, group, gates);
          this->store(access, p_.hidden.rows, group, values);
          if (kForm != Form::clamped) this->store(access, p_.value_grads, group, grads);
        }
      }
    });
  }

  /// Turns the three into gate_grad, hidden and value_grad.
  template <Form kForm>
  CUTLASS_DEVICE void differentiate(float& gate, float& value, float& grad) const {
    if constexpr (kForm == Form::clamped) {
      value = clamp(p_.activation, gate);
      gate = gate <= 0 || gate >= p_.activation.high ? 0 : grad;
    } else {
      float active = sigmoid(gate), slope = active - active * active;
      if (kForm == Form::gated) slope = active + gate * slope, active *= gate;
      gate = grad * value * slope, value *= active, grad *= active;
    }
  }

  CUTLASS_DEVICE void clear_padding() const {
    auto is_inside = this->inside();
    if (__all_sync(~0u, is_inside[1])) return;
    Base::template with_storage<false>(p_.cleared, [&](auto access) {
      PairPointers pointers = this->in_band(p_.cleared);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int group = 0; group * kGroupChannels < p_.cleared.width; ++group) {
        for (int i : {0, 1}) access.store(pointers, i, group, {}, !is_inside[i]);
      }
    });
  }
};

template <class Variant, int kSharedBytes>
const Kernel& fused_kernel() {
  using Tile = typename Variant::Tile;
  static const FusedGradient kernel({format_of<typename Tile::Math>(), Tile::kWidth},
                                    backward_stage_of<Variant, Tile, kSharedBytes>());
  return kernel;
}

}  // namespace cudakern::pairwise_grad
