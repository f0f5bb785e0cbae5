// Each stage's backward pass, on pairwise/backward.cuh. With D a branch's gradient, m the mask and
// s the gate after its sigmoid:
//
//   dvalue = D m s      dgate = dvalue * value * (1 - s)      dm = the sum of D s value
//
// Where the operands are fp16, the planes are fp32.
#pragma once

#include "pairwise/backward.cuh"
#include "trimul_grad/plane_groups.cuh"

namespace cudakern::trimul_grad {

template <class Math>
using PlanesOf = PlaneGroups<std::conditional_t<Math::kIsScaled, float, typename Math::Element>>;

template <class Math, int kWidth, int kWarpgroups, int kStages>
class ProjectBackward : public TileBackward<Math, kWidth, kWarpgroups, kStages, ProjectGradParams> {
  using Base = TileBackward<Math, kWidth, kWarpgroups, kStages, ProjectGradParams>;
  using Base::grid, Base::kSlabs, Base::p_;
  using Planes = PlanesOf<Math>;

 public:
  using Base::Base;

  CUTLASS_DEVICE void run() const {
    prefetch_planes(p_.planes[0], this->coord());
    Slabs<kSlabs> x = this->template load<kSlabs>(p_.x);
    Normaliser normaliser = this->normalise_and_store(x, p_.x, p_.eps, p_.z);
    typename Base::Rows z(x, normaliser.has_tiny_variance, NormTable(this->ring_.weights.table()),
                          NoOp{});
    prefetch_planes(p_.planes[1], this->coord());
    PerPair masks = this->masks(), of_mask{};
    CUTLASS_PRAGMA_NO_UNROLL
    for (int branch = 0; branch < 2; ++branch) {
      Planes planes(p_.planes[branch], this->coord());
      CUTLASS_PRAGMA_NO_UNROLL
      for (int group = 0; 2 * group < p_.chunks; ++group) {
        auto bits = planes.fetch(group);
        Fragment both = this->project(z);
        Groups grads = Planes::widen(bits), values = groups_of(both, 0), gates = groups_of(both, 1);
        for_each_in_groups([&](int second, int i) {
          float gate = sigmoid(gates[second][i]), gated = grads[second][i] * gate;
          float product = gated * values[second][i], mask = masks[second];
          of_mask[second] += product;
          values[second][i] = gated * mask, gates[second][i] = product * (mask - mask * gate);
        });
        const auto& to = p_.grads[branch];
        Base::template with_storage<Math::kIsScaled>(to[kValue], [&](auto access) {
          this->store(access, to[kValue], group, values);
          this->store(access, to[kGate], group, gates);
        });
      }
    }
    if (p_.mask_grad.data) write_mask_grad(of_mask);
    prefetch_pairs(p_.x, grid(), this->next_coord());
    this->write_dx(normaliser);
  }

 private:
  CUTLASS_DEVICE void write_mask_grad(PerPair own) const {
    for (int i : {0, 1}) {
      float total = sum_over_lanes<4>(own[i]);
      char* at = p_.mask_grad.data + this->coord().offset(grid(), p_.mask_grad, pair_in_warp(i));
      if (quad_lane() == 0 && this->inside()[i]) *reinterpret_cast<float*>(at) = total;
    }
  }
};

template <class Math, int kWidth, int kWarpgroups, int kStages>
class OutputBackward : public TileBackward<Math, kWidth, kWarpgroups, kStages, OutputGradParams> {
  using Base = TileBackward<Math, kWidth, kWarpgroups, kStages, OutputGradParams>;
  using Base::grid, Base::kGroups, Base::kSlabs, Base::p_;
  using typename Base::Rows;
  using Planes = PlanesOf<Math>;

 public:
  using Base::Base;

  CUTLASS_DEVICE void run() const {
    prefetch_pairs(p_.x, grid(), this->coord()), prefetch_pairs(p_.dy, grid(), this->coord());
    Slabs<kSlabs> slabs = load_t<kSlabs>();
    Normaliser of_t = this->normalise_and_store(slabs, p_.t, p_.t_eps, p_.normed_t);
    Rows normed_t(slabs, of_t.has_tiny_variance, NormTable(this->ring_.weights.table()), NoOp{});
    slabs = this->template load<kSlabs>(p_.x);
    bool may_be_small = this->normalise_and_store(slabs, p_.x, p_.eps, p_.z).has_tiny_variance;
    Rows z(slabs, may_be_small, Base::table_at(p_.lead.table), NoOp{});
    CUTLASS_PRAGMA_NO_UNROLL
    for (int chunk = 0; chunk < p_.chunks; ++chunk) differentiate(z, normed_t, chunk);
    write_dt(of_t);
    prefetch_planes(p_.t, this->next_coord());
    write_dz();
  }

 private:
  template <int kCount>
  CUTLASS_DEVICE Slabs<kCount> load_t(int first = 0) const {
    Planes planes(p_.t, this->coord());
    typename Planes::Bits bits[2 * kCount];
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < 2 * kCount; ++group) bits[group] = planes.fetch(2 * first + group);
    Slabs<kCount> slabs;
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < 2 * kCount; ++group) {
      Groups values = Planes::widen(bits[group]);
      for_each_in_groups([&](int second, int i) {
        slabs[group / 2][fragment_index(second, group % 2, i)] = values[second][i];
      });
    }
    return slabs;
  }

  CUTLASS_DEVICE void differentiate(Rows& z, Rows& normed_t, int chunk) const {
    Fragment grads = this->template load_dy<1>(this->masks(), chunk)[0];
    Fragment gates = this->project(z);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) {
      float gate = sigmoid(gates[i]);
      grads[i] *= gate, gates[i] = grads[i] - grads[i] * gate;
    }
    this->store_slab(p_.grads[kValue], chunk, grads);
    Fragment values = this->project(normed_t);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) gates[i] *= values[i];
    this->store_slab(p_.grads[kGate], chunk, gates);
  }

  CUTLASS_DEVICE void write_dt(const Normaliser& normaliser) const {
    auto grad = this->multiply_back(p_.backs[kValue]);
    // The test keeps a slab's loads from starting early, and spilling.
    auto read = Base::by_slabs([&](int slab) {
      return slab * kSlabChannels < p_.t.width ? load_t<1>(slab)[0] : Fragment{};
    });
    NormGrad<kWidth> norm_grad(Base::table_at(p_.normed_t.table), p_.norm_sums);
    auto means = norm_grad.measure(grad, normaliser, p_.t.width, read);
    Planes dt(p_.dt, this->coord());
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group)
      dt.store(group, means.finish(grad, group, read(group)), this->in_grid() < grid().tiles);
  }

  CUTLASS_DEVICE void write_dz() const {
    auto grad = this->multiply_back(p_.backs[kGate]);
    PairPointers out(p_.out, grid(), this->coord());
    auto is_inside = this->inside();
    with_access<typename Math::Element, false>(p_.out, [&](auto access) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i)
        access.store(out, i % 2, i / 2, groups_of(grad, i / 2)[i % 2], is_inside[i % 2]);
    });
  }
};

template <class Variant, int kSharedBytes>
const Kernel& streamed_kernel() {
  using Project = typename Variant::Project;
  static const Streamed kernel(
      {format_of<typename Project::Math>(), Project::kWidth},
      backward_stage_of<Variant, Project, kSharedBytes>(),
      backward_stage_of<Variant, typename Variant::Output, kSharedBytes>());
  return kernel;
}

}  // namespace cudakern::trimul_grad
