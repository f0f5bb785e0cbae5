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
    this->park(normaliser);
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
    this->write_dx();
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
  using typename Base::Grad, typename Base::Rows;
  using Planes = PlanesOf<Math>;

 public:
  using Base::Base;

  CUTLASS_DEVICE void run() const {
    prefetch_pairs(p_.x, grid(), this->coord()), prefetch_pairs(p_.dy, grid(), this->coord());
    // These loops of two keep a tile's code within the instruction cache.
    Rows normed_t{}, z{};
    CUTLASS_PRAGMA_NO_UNROLL
    for (int is_x = 0; is_x < 2; ++is_x) {
      Slabs<kSlabs> slabs = is_x ? this->template load<kSlabs>(p_.x) : load_t<kSlabs>();
      Normaliser normaliser = this->normalise_and_store(
          slabs, is_x ? p_.x : p_.t, is_x ? p_.eps : p_.t_eps, is_x ? p_.z : p_.normed_t);
      if (!is_x) this->park(normaliser);
      normed_t = z;
      z = {slabs, normaliser.has_tiny_variance,
           Table{is_x ? p_.lead : p_.first, is_x ? p_.x : p_.t}, NoOp{}};
    }
    CUTLASS_PRAGMA_NO_UNROLL
    for (int chunk = 0; chunk < p_.chunks; ++chunk) differentiate(z, normed_t, chunk);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int projection = kValue; projection <= kGate; ++projection) {
      if (projection == kGate) prefetch_planes(p_.t, this->next_coord());
      auto grad = this->multiply_back(p_.backs[projection]);
      projection == kValue ? write_dt(grad) : write_dz(grad);
    }
  }

 private:
  // Here and in write_dt(), the test of the width keeps a slab's loads from starting early.
  struct Table {
    const Panel& panel;
    const PairTensor& rows;

    template <bool>
    CUTLASS_DEVICE void apply(int slab, Fragment& values) const {
      Base::table_at(panel.table).template apply<true>(slab, values);
    }
  };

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

  /// Times the dropout mask. Padding gets zeros.
  CUTLASS_DEVICE Groups load_dy(int group) const {
    Groups dy;
    with_access<typename Math::Element, false>(p_.dy, [&](auto access) {
      PairCoord at = this->coord();
      auto is_inside = this->inside();
      auto read = [&](const PairTensor& pairs) {
        PairPointers pointers(pairs, grid(), at);
        return Groups{access.widen(access.fetch(pointers, 0, group, is_inside[0])),
                      access.widen(access.fetch(pointers, 1, group, is_inside[1]))};
      };
      dy = read(p_.dy);
      if (!p_.dropout.data) return;
      Groups factors = read(p_.dropout);
      for_each_in_groups([&](int second, int i) { dy[second][i] *= factors[second][i]; });
    });
    return dy;
  }

  CUTLASS_DEVICE void differentiate(Rows& z, Rows& normed_t, int chunk) const {
    Fragment gates = this->project(z);
    CUTLASS_PRAGMA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Groups grads = load_dy(2 * chunk + half);
      for_each_in_groups([&](int second, int i) {
        float &own = gates[fragment_index(second, half, i)], gate = sigmoid(own);
        grads[second][i] *= gate, own = grads[second][i] - grads[second][i] * gate;
      });
      Base::template with_storage<true>(p_.grads[kValue], [&](auto access) {
        this->store(access, p_.grads[kValue], 2 * chunk + half, grads);
      });
    }
    // The product leaves too few registers for all of the gates.
    volatile float* spare = &this->parked_[kWarpgroups * kWarpgroupThreads + thread_index()].x;
    for (int i : {0, 1, 2, 3}) spare[i] = gates[i];
    Fragment values = this->project(normed_t);
    for (int i : {0, 1, 2, 3}) gates[i] = spare[i];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kVec2s; ++i) gates[i] *= values[i];
    this->store_slab(p_.grads[kGate], chunk, gates);
  }

  CUTLASS_DEVICE void write_dt(Grad& grad) const {
    auto read = Base::by_slabs([&](int slab) {
      return slab * kSlabChannels < p_.t.width ? load_t<1>(slab)[0] : Fragment{};
    });
    NormGrad<kWidth> norm_grad(Base::table_at(p_.normed_t.table), p_.norm_sums);
    auto means = norm_grad.measure(grad, this->parked(), p_.t.width, read);
    Planes dt(p_.dt, this->coord());
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group)
      dt.store(group, means.finish(grad, group, read(group)), this->in_grid() < grid().tiles);
  }

  CUTLASS_DEVICE void write_dz(const Grad& grad) const {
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
