// The skeleton of a backward pass through a norm and the layers after it. A warpgroup takes a tile
// of pairs through two phases, and all take the weights from one ring (ring.cuh):
//
//   1. It normalises x, computes the layers again, and stores the gradients of their results.
//   2. It loads those from L2, multiplies them by the weights, and goes back through the norm.
//
// The phases never hold their registers at the same time, and a warp reads back only its own pairs.
// A family's subclass of TileBackward has the first phase.
#pragma once

#include "core/overlap.cuh"
#include "pairwise/backward.hpp"
#include "pairwise/down_product.cuh"
#include "pairwise/norm_backward.cuh"
#include "pairwise/ring.cuh"
#include "pairwise/stage.cuh"

namespace cudakern::pairwise {

/// As in backward.hpp.
struct BackwardOrder {
  using Params = BackwardParams;

  template <class Loader>
  static CUTLASS_DEVICE void load(const Params& p, int piece, Loader loader) {
    if (int chunk = piece - p.lead.steps - p.first.steps; chunk >= 0) {
      bool is_second = chunk >= p.backs[0].chunks;
      loader.chunk = chunk - (is_second ? p.backs[0].chunks : 0);
      loader.scales = &p.backs[is_second].panel;
      return loader.slabs(*loader.scales);
    }
    int chunk, part;
    p.chunk_pieces(chunk, part, piece);
    bool has_lead = p.lead.steps > 0, is_lead = has_lead && part == 0;
    loader.step(is_lead ? p.lead : p.first, is_lead ? chunk : piece - has_lead * (chunk + 1));
  }
};

/// Stores 16-bit values of which a thread has runs of four, as it has of fp32.
template <class Stored>
struct HalfVectors {
  static CUTLASS_DEVICE void store(const PairPointers& pointers, int second, int group,
                                   const Group& values, bool is_wanted) {
    uint4 bits = Vectors<Stored>::narrow(values.data());
    int first = 32 * group + 4 * quad_lane();
    auto* at = reinterpret_cast<Stored*>(pointers.starts[second]) + first;
    asm volatile(
        "{ .reg .pred p; setp.gt.s32 p, %5, 0; @p st.global.v2.u32 [%0], {%1, %2};"
        "setp.gt.s32 p, %5, 16; @p st.global.v2.u32 [%0 + 32], {%3, %4}; }" ::"l"(at),
        "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w),
        "r"(is_wanted ? pointers.pairs.width - first : 0));
  }
};

/// The first or second half of a fragment, or any group of a wider accumulator.
template <class Values>
CUTLASS_DEVICE Groups groups_of(const Values& values, int group) {
  Groups found;
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 16; ++i) found[i / 8][i % 8] = values[fragment_index(i / 8, group, i % 8)];
  return found;
}

template <class Body>
CUTLASS_DEVICE void for_each_in_groups(Body body) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < 16; ++i) body(i % 2, i / 2);
}

/// kWidth is the most channels of a norm, and of dy.
template <class Math_, int kWidth_, int kWarpgroups_, int kStages, class Params_>
class TileBackward {
 public:
  using Math = Math_;
  using Params = Params_;
  static constexpr int kWidth = kWidth_, kWarpgroups = kWarpgroups_;
  using Ring = WeightRing<Math, kWidth, kStages, 4 * kWarpgroups, BackwardOrder>;

  /// `tile` counts within the band.
  CUTLASS_DEVICE TileBackward(const Params& params, Ring& ring, float4* parked, int tile)
      : p_(params), ring_(ring), parked_(parked), tile_(tile) {}

 protected:
  using Element = typename Math::Element;
  using Rows = HeldRows<Math, kWidth>;
  using Grad = typename NormGrad<kWidth>::Grad;
  static constexpr int kSlabs = kWidth / kSlabChannels, kGroups = kWidth / kGroupChannels;

  /// These are computed for each use, which takes fewer registers than keeping them would.
  CUTLASS_DEVICE int in_grid() const {
    int tile = tile_;
    asm volatile("" : "+r"(tile));
    return p_.band.index * p_.band.tiles + tile;
  }

  /// The last band's padding repeats the last tile, and none of its pairs is inside.
  CUTLASS_DEVICE PairCoord coord(int ahead = 0) const {
    return {grid(), min(in_grid() + ahead, grid().tiles - 1), int(thread_index() / 32 % 4)};
  }

  CUTLASS_DEVICE PairCoord next_coord() const { return coord(kWarpgroups * gridDim.x); }
  CUTLASS_DEVICE const Grid& grid() const { return p_.band.grid; }

  CUTLASS_DEVICE cute::array<bool, 2> inside() const {
    PairCoord at = coord();
    bool is_real = in_grid() < grid().tiles;
    return {is_real && at.is_inside(grid(), pair_in_warp(0)),
            is_real && at.is_inside(grid(), pair_in_warp(1))};
  }

  /// Zero for padding.
  CUTLASS_DEVICE PerPair masks() const {
    PerPair found;
    for (int i : {0, 1}) {
      int64_t offset = coord().template offset<uint32_t>(grid(), p_.mask, pair_in_warp(i));
      float mask = read<float>(p_.mask, offset, 1);
      found[i] = inside()[i] ? mask : 0;
    }
    return found;
  }

  CUTLASS_DEVICE PairPointers in_band(const ChannelView& matrix) const {
    return {matrix, tile_ * kTilePairs + thread_index() / 32 % 4 * kWarpPairs};
  }

  /// Calls `body` with the access to a band's matrix. With kAnyRun, that may only store.
  template <bool kAnyRun, class Body>
  static CUTLASS_DEVICE void with_storage(const ChannelView& matrix, Body body) {
    if constexpr (Math::kIsScaled) {
      if (matrix.dtype == DType::f32) return body(Vectors<float>{});
    }
    if constexpr (kAnyRun) {
      if (matrix.run == 4) return body(HalfVectors<Element>{});
    }
    body(Vectors<Element>{});
  }

  template <class Access>
  CUTLASS_DEVICE void store(Access, const ChannelView& to, int group, const Groups& values) const {
    PairPointers pointers = in_band(to);
    for (int i : {0, 1}) Access::store(pointers, i, group, values[i], true);
  }

  CUTLASS_DEVICE void store_slab(const ChannelView& to, int slab, const Fragment& values) const {
    with_storage<true>(to, [&](auto access) {
      store(access, to, 2 * slab, groups_of(values, 0));
      store(access, to, 2 * slab + 1, groups_of(values, 1));
    });
  }

  CUTLASS_DEVICE void store_ones(const LayerInput& input) const {
    if (!input.ones.width) return;
    Groups ones;
    for_each_in_groups([&](int second, int i) { ones[second][i] = 1; });
    with_storage<false>(input.ones, [&](auto access) { store(access, input.ones, 0, ones); });
  }

  template <int kCount>
  CUTLASS_DEVICE Slabs<kCount> load(const PairTensor& pairs, int first = 0) const {
    Slabs<kCount> slabs;
    with_access<Element, false>(pairs, [&](auto access) {
      slabs = load_slabs<kCount>(access, PairPointers(pairs, grid(), coord()), NoOp{}, first);
    });
    return slabs;
  }

  static CUTLASS_DEVICE NormTable table_at(const Address& table) {
    __builtin_assume(__isGlobal(table.data));
    return NormTable(table.data);
  }

  /// Normalises in place, and stores the result with its gains and shifts.
  CUTLASS_DEVICE Normaliser normalise_and_store(Slabs<kSlabs>& slabs, const PairTensor& pairs,
                                                float eps, const NormedInput& to) const {
    Normaliser normaliser = normalise(slabs, pairs, eps);
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab * kSlabChannels >= to.rows.width) break;
      Fragment values = slabs[slab];
      table_at(to.table).apply(slab, values);
      store_slab(to.rows, slab, values);
    }
    store_ones(to);
    return normaliser;
  }

  /// The second phase's normaliser waits in shared memory.
  CUTLASS_DEVICE void park(const Normaliser& of) const {
    parked_[thread_index()] = {of.scales[0], of.scales[1], of.shifts[0], of.shifts[1]};
  }

  CUTLASS_DEVICE Normaliser parked() const {
    float4 own = parked_[thread_index()];
    return {{own.x, own.y}, {own.z, own.w}};
  }

  /// By the next step of the weights.
  template <class Overlapped = NoOp>
  CUTLASS_DEVICE Fragment project(Rows& rows, Overlapped overlapped = {}) const {
    Fragment found = rows.project(ring_.weights, ring_.acquire(), overlapped);
    ring_.release();
    return found;
  }

  CUTLASS_DEVICE Grad multiply_back(const BackProduct& product) const {
    // The stores were the warp's own, but other lanes'.
    __syncwarp();
    asm volatile("" ::: "memory");
    DownProduct<Math, kWidth, 0> totals(product.panel);
    with_storage<false>(product.grads, [&](auto access) {
      using Access = decltype(access);
      typename Access::Bits bits[4];
      auto fetch = [&](int chunk) {
        PairPointers pointers = in_band(product.grads);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) bits[i] = Access::fetch(pointers, i % 2, 2 * chunk + i / 2);
      };
      fetch(0);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 1; i < kChunksAhead; ++i) prefetch_chunk(product.grads, i);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int chunk = 0; chunk < product.chunks; ++chunk) {
        prefetch_chunk(product.grads, chunk + kChunksAhead);
        int stage = ring_.acquire();
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          if constexpr (Math::kIsScaled) {
            Hidden values;
            for_each_in_groups([&](int second, int i) {
              values[fragment_index(second, 0, i)] = Access::widen(bits[2 * half + second])[i];
            });
            totals.set(half, values, ring_.scales());
          } else {
            totals.set(half, bits[2 * half][0], bits[2 * half + 1][0]);
          }
        }
        fetch(chunk + 1);
        totals.multiply(ring_.weights, stage);
        ring_.release();
      }
    });
    Grad grad;
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kSlabs; ++step) {
      Fragment values = totals.result(step);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kVec2s; ++i) grad[step * 2 * kVec2s + i] = values[i];
    }
    return grad;
  }

  /// From `read(slab)`, a function that reads a norm's input by groups, in their order.
  template <class Read>
  static CUTLASS_DEVICE auto by_slabs(Read read) {
    return [=, slab = Fragment{}](int group) mutable {
      if (group % 2 == 0) slab = read(group / 2);
      return groups_of(slab, group % 2);
    };
  }

  /// out = residual + the gradient of x, where that of z is prior_grad + the first back product.
  CUTLASS_DEVICE void write_dx() const {
    for (const PairTensor* each : {&p_.prior_grad, &p_.residual, &p_.x})
      prefetch_pairs(*each, grid(), coord());
    Grad grad = multiply_back(p_.backs[0]);
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (slab * kSlabChannels >= p_.prior_grad.width) break;
      Fragment prior = load<1>(p_.prior_grad, slab)[0];
      auto is_inside = inside();
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kVec2s; ++i)
        grad[slab * 2 * kVec2s + i] += prior[i] * float(is_inside[i / 2 % 2]);
    }
    auto read_x = by_slabs([&](int slab) { return load<1>(p_.x, slab)[0]; });
    NormGrad<kWidth> norm_grad(table_at(p_.z.table), p_.norm_sums);
    auto means = norm_grad.measure(grad, parked(), p_.x.width, read_x);
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      with_access<Element, false>(p_.x, [&](auto access) {
        PairCoord at = coord();
        auto is_inside = inside();
        PairPointers x(p_.x, grid(), at), residual(p_.residual, grid(), at),
            out(p_.out, grid(), at);
        Slabs<1> added,
            own = load_slabs<1>(
                access, x, [&](auto) { added = load_slabs<1>(access, residual, NoOp{}, slab); },
                slab);
        CUTLASS_PRAGMA_UNROLL
        for (int half = 0; half < 2; ++half) {
          Groups dx = means.finish(grad, 2 * slab + half, groups_of(own[0], half));
          for_each_in_groups(
              [&](int second, int i) { dx[second][i] += groups_of(added[0], half)[second][i]; });
          for (int i : {0, 1}) access.store(out, i, 2 * slab + half, dx[i], is_inside[i]);
        }
      });
    }
  }

  const Params& p_;
  Ring& ring_;
  float4* parked_;
  int tile_;

 private:
  static constexpr int kChunksAhead = 4;

  /// Into L2, for gradients that another kernel wrote. Two lanes take a pair.
  CUTLASS_DEVICE void prefetch_chunk(const ChannelView& grads, int chunk) const {
    unsigned thread = thread_index() % kWarpgroupThreads;
    int channel = chunk * kSlabChannels + thread % 2 * kGroupChannels;
    uint64_t pair = tile_ * kTilePairs + thread / 2;
    if (channel < grads.width)
      prefetch_line(grads.data + pair * uint32_t(grads.column) + channel * grads.element_bytes);
  }
};

/// Runs a subclass of TileBackward on each of a warpgroup's tiles.
template <class Tile>
struct BackwardStage {
  using Params = typename Tile::Params;
  using Ring = typename Tile::Ring;
  static constexpr int kWarpgroups = Tile::kWarpgroups, kPanelBytes = Ring::kPanelBytes;

  struct SharedStorage {
    alignas(1024) typename Ring::SharedStorage ring;
    float4 parked[2 * kWarpgroups * kWarpgroupThreads];  // a normaliser, and a spare vector
  };

  static CUTLASS_DEVICE void run(const Params& p, SharedStorage& shared) {
    wait_for_previous_kernel();
    admit_next_kernel();
    if (p.band.index == 0) NormGrad<Tile::kWidth>(NormTable(nullptr), p.norm_sums).clear_sums();
    int stride = kWarpgroups * gridDim.x;
    int rounds = (p.band.tiles - 1 - blockIdx.x) / stride + 1;  // of the block's first warpgroup
    Ring ring(p, shared.ring, rounds);
    int tile = cutlass::canonical_warp_idx_sync() / 4 * gridDim.x + blockIdx.x;
    CUTLASS_PRAGMA_NO_UNROLL
    for (; tile < p.band.tiles; tile += stride, --rounds) Tile(p, ring, shared.parked, tile).run();
    ring.skip(rounds);
  }
};

template <class Variant, class Tile, int kSharedBytes>
StageKernel backward_stage_of() {
  static_assert(sizeof(typename BackwardStage<Tile>::SharedStorage) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernel");
  return stage_of<Variant, BackwardStage<Tile>>();
}

}  // namespace cudakern::pairwise
