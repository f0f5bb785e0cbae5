// One warpgroup's backward pass through a branch (a, b or the output), a tile at a time. See
// shared_storage.cuh.
//
// With D the branch's gradient, m the mask and s the gate after its sigmoid:
//
//   dvalue = D m s      dgate = dvalue * value * (1 - s)      dm = the sum of D s value
//
// A warp writes and reads back only its own 16 pairs of a tile. The warpgroup synchronises wherever
// wgmma or TMA is about to read what its warps wrote.
#pragma once

#include "core/warpgroups.cuh"
#include "pairwise/norm_backward.cuh"
#include "sm80/copy.cuh"
#include "trimul_grad/weight_grad.cuh"

namespace cudakern::trimul_grad {

/// `Stored` is the type of x.
template <int kWidth, bool kIsOutput, class Stored>
class BranchBackward {
  static constexpr int kGroups = kWidth / 32, kSlabs = kWidth / kSlabChannels;
  using Access = Vectors<Stored>;
  using Tile = trimul_grad::Tile<kWidth>;

 public:
  CUTLASS_DEVICE BranchBackward(const BranchParams& params, SharedStorage<kWidth>& shared, int warp)
      : p_(params), shared_(shared), warpgroup_(warp / 4), warp_(warp % 4) {}

  CUTLASS_DEVICE void run() const {
    WeightGrad<kWidth, kIsOutput> weight_grad(shared_, warpgroup_);
    norm_grad().clear_sums();
    bool needs_param_grads = p_.products.data;
    int stride = kWarpgroups * gridDim.x, tile = warpgroup_ * gridDim.x + blockIdx.x,
        iteration = warpgroup_;
    request(tile);
    if (tile < p_.grid.tiles) prefetch(coord(tile));
    shared_.load_weights(p_.panels[warpgroup_], warpgroup_);
    for (; tile < p_.grid.tiles; tile += stride, iteration += kWarpgroups) {
      int phase = iteration / kWarpgroups % 2;
      PendingLoad pending = fetch_mask(coord(tile));
      Normaliser normaliser = normalise_x(coord(tile), phase);
      float mask = !kIsOutput && p_.mask.data ? pending.value(p_.mask) : 1;
      if constexpr (kIsOutput) copy_dy_to_shared(coord(tile));
      if (tile + stride < p_.grid.tiles) prefetch(coord(tile + stride));
      shared_.full[warpgroup_].wait(phase);
      if constexpr (kIsOutput) normaliser = normalise_t();
      fence_and_sync();

      if (needs_param_grads && iteration > 0) weight_grad.accumulate_tile(iteration - 1);
      gate_backward(tile, mask);
      fence_and_sync();
      if (needs_param_grads && is_leader()) shared_.grads_ready[warpgroup_].arrive();
      if constexpr (kIsOutput) {
        if (needs_param_grads) weight_grad.accumulate_tile(iteration);
        write_dt(tile, normaliser);
        Accumulator<kWidth> dz{};
        projection_backward(dz, kGate, kGate);
        if (is_leader()) cute::tma_store_wait<0>();
        request(tile + stride);
        write_dz(tile, dz);
      } else {
        bool x_takes_planes = sizeof(Stored) > 2 && p_.is_last;
        if (!x_takes_planes) request(tile + stride);
        if (p_.is_last) request_x(tile);
        auto prior_grad = fetch_prior_grad(tile);
        if (needs_param_grads) weight_grad.accumulate_tile(iteration);
        Accumulator<kWidth> dz = widened(prior_grad);
        projection_backward(dz, kValue, kGate);
        p_.is_last ? write_dx(tile, dz, normaliser) : write_dz(tile, dz);
        if (x_takes_planes) fence_and_sync(), request(tile + stride);
      }
    }
    shared_.wait_for_weights();  // shared memory must outlive the copies
    if (!needs_param_grads) return;
    if (tile - int(gridDim.x) < p_.grid.tiles) weight_grad.accumulate_tile(iteration - 1);
    weight_grad.write(p_);
  }

 private:
  CUTLASS_DEVICE TileBuffers<kWidth>& buffers() const { return shared_.tile_buffers[warpgroup_]; }
  CUTLASS_DEVICE PairCoord coord(int tile) const { return {p_.grid, tile, warp_}; }
  CUTLASS_DEVICE bool is_leader() const { return thread_index() % kWarpgroupThreads == 0; }

  /// For norm_out in the output stage, and for norm_in in the project stage.
  CUTLASS_DEVICE NormGrad<kWidth> norm_grad() const {
    return {NormTable(shared_.tables[kValue]), p_.norm_sums};
  }

  CUTLASS_DEVICE void fence_and_sync() const {
    cutlass::arch::fence_view_async_shared();
    sync_warpgroups(warpgroup_);
  }

  /// Starts loading a tile of the planes, with zeros for the channels past the width.
  CUTLASS_DEVICE void request(int tile) const {
    if (tile >= p_.grid.tiles || !is_leader()) return;
    PairCoord at = coord(tile);
    Barrier& full = shared_.full[warpgroup_];
    full.arrive_and_expect_tx(Tile::kBytes);
    cute::SM90_TMA_LOAD_4D::copy(&p_.planes_map, reinterpret_cast<uint64_t*>(&full),
                                 sm90::kEvictFirst, buffers().planes, at.pair, 0, at.item, 0);
  }

  CUTLASS_DEVICE void prefetch(const PairCoord& at) const {
    prefetch_pairs(p_.x, p_.grid, at);
    prefetch_pairs(kIsOutput ? p_.dy : p_.prior_grad, p_.grid, at);
    if (!kIsOutput && p_.is_last) prefetch_pairs(p_.residual, p_.grid, at);
    if (!kIsOutput && p_.mask.data) prefetch_line(p_.mask.data + mask_offset(at));
  }

  /// Each lane reads the mask of one of its warp's pairs.
  CUTLASS_DEVICE int64_t mask_offset(const PairCoord& at) const {
    return at.offset<uint32_t>(p_.grid, p_.mask, thread_index() % kWarpPairs);
  }

  CUTLASS_DEVICE PendingLoad fetch_mask(const PairCoord& at) const {
    return kIsOutput ? PendingLoad() : PendingLoad(p_.mask, mask_offset(at));
  }

  CUTLASS_DEVICE Normaliser normalise_x(const PairCoord& at, int phase) const {
    auto x = load_slabs<kSlabs>(Access{}, PairPointers(p_.x, p_.grid, at));
    Normaliser normaliser = normalise(x, p_.x, p_.eps);
    shared_.wait_for_weights();
    if (p_.products.data) shared_.grads_consumed[warpgroup_].wait(phase ^ 1);
    store_normed(x, kGate, buffers().u);
    return normaliser;
  }

  CUTLASS_DEVICE Normaliser normalise_t() const {
    auto t = load_transposed<kSlabs>(buffers().planes);
    Normaliser normaliser = normalise(t, p_.t, p_.t_eps);
    store_normed(t, kValue, buffers().v);
    return normaliser;
  }

  /// Applies the gains and shifts of the norm before a projection, and stores the result in `tile`.
  CUTLASS_DEVICE void store_normed(Slabs<kSlabs>& normed, Projection projection, char* tile) const {
    SharedFragment own(tile);
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      NormTable(shared_.tables[projection]).apply(slab, normed[slab]);
      cute::array<uint32_t, kVec2s> packed;
      take_term<bf16>(normed[slab], packed);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kVec2s; i += 4) own.store(slab * kVec2s + i, &packed[i]);
    }
  }

  /// dy is kept in the buffer that the value's gradient later overwrites.
  CUTLASS_DEVICE void copy_dy_to_shared(const PairCoord& at) const {
    auto copy = [&](auto access) {
      using Access = decltype(access);
      PairPointers pointers(p_.dy, p_.grid, at);
      typename Access::Bits bits[2 * kGroups];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) bits[i] = Access::fetch(pointers, i % 2, i / 2);
      auto narrow = [&](int i) {
        if (Access::kRun == 8 && !p_.dropout.data) return bits[i][0];
        Group values = Access::widen(bits[i]);
        if (p_.dropout.data) {
          Group factors = Access::widen(Access::fetch({p_.dropout, p_.grid, at}, i % 2, i / 2));
          CUTLASS_PRAGMA_UNROLL
          for (int j = 0; j < 8; ++j) values[j] *= factors[j];
        }
        return Vectors<bf16>::narrow(values.data());
      };
      SharedFragment own(buffers().grads[kValue]);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kGroups; i += 2) {
        uint4 one = narrow(i), other = narrow(i + 1);
        uint32_t packed[] = {one.x, other.x, one.y, other.y, one.z, other.z, one.w, other.w};
        for (int j : {0, 4}) own.store(4 * i + j, packed + j);
      }
    };
    p_.dy.dtype == DType::bf16 || std::is_same_v<Stored, bf16> ? copy(Vectors<bf16>{})
                                                               : copy(Access{});
  }

  /// Writes the gradients of the value and the gate to the warpgroup's buffers.
  CUTLASS_DEVICE void gate_backward(int tile, float mask) const {
    float of_mask[2] = {};
    if (!coord(tile).is_inside(p_.grid, thread_index() % kWarpPairs)) mask = 0;
    float masks[] = {__shfl_sync(~0u, mask, pair_in_warp(0)),
                     __shfl_sync(~0u, mask, pair_in_warp(1))};

    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < kWidth / kStepColumns; ++step) {
      Accumulator<kStepColumns> values{}, gates{};
      if (p_.is_biased) values = biases(kValue, step), gates = biases(kGate, step);
      auto issue = [&] {
        Tile u(buffers().u), v(kIsOutput ? buffers().v : buffers().u);
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < kWidth / kDepth; ++k) {
          gates.add(u.k_major(k), Tile(shared_.weights[kGate]).k_major(k, step));
          values.add(v.k_major(k), Tile(shared_.weights[kValue]).k_major(k, step));
        }
      };
      multiply(issue, NoOp{}, values, gates);

      SharedFragment grads(buffers().grads[kValue]);
      CUTLASS_PRAGMA_UNROLL
      for (int first = 0; first < kVec2s; first += 4) {
        int vec2 = step * kVec2s + first;
        uint32_t given[4], found[2][4];
        if constexpr (kIsOutput) {
          grads.load(vec2, given);
        } else {
          load_transposed(buffers().planes, vec2, given);
        }
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          float m = masks[i % 2], of_value[2], of_gate[2];
          float2 upstream = widen_pair<bf16>(given[i]);
          for (int j : {0, 1}) {
            float gate_value = sigmoid(gates[2 * (first + i) + j]);
            float gated = (j ? upstream.y : upstream.x) * gate_value;
            float product = gated * values[2 * (first + i) + j];
            of_mask[i % 2] += product;
            of_value[j] = gated * m, of_gate[j] = product * (m - m * gate_value);
          }
          found[kValue][i] = round_pair<bf16>(of_value[0], of_value[1]);
          found[kGate][i] = round_pair<bf16>(of_gate[0], of_gate[1]);
        }
        for (int projection : {kValue, kGate})
          grads.store(vec2, found[projection], projection * Tile::kBytes);
      }
    }
    if (!kIsOutput && p_.mask_grad.data) write_mask_grad(coord(tile), of_mask);
  }

  /// The biases are read through L1, since shared memory is full.
  CUTLASS_DEVICE Accumulator<kStepColumns> biases(Projection projection, int step) const {
    const Panel& panel = p_.panels[projection];
    __builtin_assume(__isGlobal(panel.constants.data));
    return {trimul::biases(panel.constants.data + step * kConstantBytes)};
  }

  CUTLASS_DEVICE void write_mask_grad(const PairCoord& at, const float (&own)[2]) const {
    float totals[] = {sum_over_lanes<4>(own[0]), sum_over_lanes<4>(own[1])};
    int pair = pair_in_warp(quad_lane() % 2);
    if (quad_lane() >= 2 || !at.is_inside(p_.grid, pair)) return;
    auto* to = reinterpret_cast<float*>(p_.mask_grad.data + at.offset(p_.grid, p_.mask_grad, pair));
    accumulate(to, quad_lane() ? totals[1] : totals[0], !p_.is_last);
  }

  /// Adds the gradient of a norm's result that comes through the projections `first` to `last`.
  CUTLASS_DEVICE void projection_backward(Accumulator<kWidth>& accumulator, Projection first,
                                          Projection last) const {
    auto issue = [&] {
      CUTLASS_PRAGMA_UNROLL
      for (int projection = first; projection <= last; ++projection) {
        Tile grad(buffers().grads[projection]), weights(shared_.weights[projection]);
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < kWidth / kDepth; ++k) {
          accumulator.add(grad.k_major(k), weights.mn_major(k));
        }
      }
    };
    multiply(issue, NoOp{}, accumulator);
  }

  using PriorGradBits = cute::array<typename Access::Bits, 2 * kGroups>;

  /// Padding gets zeros, since it counts in the norm's sums.
  CUTLASS_DEVICE PriorGradBits fetch_prior_grad(int tile) const {
    PairCoord at = coord(tile);
    PairPointers pointers(p_.prior_grad, p_.grid, at);
    PriorGradBits bits;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      bits[i] = Access::fetch(pointers, i % 2, i / 2, at.is_inside(p_.grid, pair_in_warp(i % 2)));
    }
    return bits;
  }

  static CUTLASS_DEVICE Accumulator<kWidth> widened(const PriorGradBits& bits) {
    Accumulator<kWidth> accumulator;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16 * kGroups; ++i) {
      accumulator[fragment_index(i / 8 % 2, i / 16, i % 8)] = Access::widen(bits[i / 8])[i % 8];
    }
    return accumulator;
  }

  /// Where a thread keeps a vector of x. The warpgroup's threads have consecutive 16-byte slots.
  CUTLASS_DEVICE uint4* kept_x(int second, int group, int vector) const {
    int row = (2 * group + second) * (8 / Access::kRun) + vector;
    return reinterpret_cast<uint4*>(buffers().v) + row * kWarpgroupThreads +
           thread_index() % kWarpgroupThreads;
  }

  CUTLASS_DEVICE void request_x(int tile) const {
    PairPointers pointers(p_.x, p_.grid, coord(tile));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      Access::for_each_vector(pointers, i % 2, i / 2, [&](int vector, uint4* at, bool is_inside) {
        sm80::copy_async(cute::cast_smem_ptr_to_uint(kept_x(i % 2, i / 2, vector)),
                         {at, is_inside ? 16 : 0});
      });
    }
    cute::cp_async_fence();
  }

  CUTLASS_DEVICE void write_dz(int tile, const Accumulator<kWidth>& dz) const {
    PairCoord at = coord(tile);
    PairPointers out(p_.out, p_.grid, at);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      Group values;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 8; ++j) values[j] = dz[fragment_index(i % 2, i / 2, j)];
      Access::store(out, i % 2, i / 2, values, at.is_inside(p_.grid, pair_in_warp(i % 2)));
    }
  }

  /// The residual's gradient is fetched a group ahead.
  CUTLASS_DEVICE void write_dx(int tile, Accumulator<kWidth>& dz,
                               const Normaliser& normaliser) const {
    auto read = [&](int group) {
      Groups x;
      for (int second : {0, 1}) {
        typename Access::Bits bits;
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < bits.size(); ++i) bits[i] = *kept_x(second, group, i);
        x[second] = Access::widen(bits);
      }
      return x;
    };
    cute::cp_async_wait<0>();
    auto means = norm_grad().measure(dz, normaliser, p_.x.width, read);

    PairCoord at = coord(tile);
    PairPointers residual(p_.residual, p_.grid, at), out(p_.out, p_.grid, at);
    typename Access::Bits ahead[] = {Access::fetch(residual, 0, 0), Access::fetch(residual, 1, 0)};
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Groups dx = means.finish(dz, group, read(group));
      for (int second : {0, 1}) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8; ++i) dx[second][i] += Access::widen(ahead[second])[i];
        if (group + 1 < kGroups) ahead[second] = Access::fetch(residual, second, group + 1);
        Access::store(out, second, group, dx[second], at.is_inside(p_.grid, pair_in_warp(second)));
      }
    }
  }

  CUTLASS_DEVICE void write_dt(int tile, const Normaliser& normaliser) const {
    auto read = [&](int group) {
      uint32_t packed[8];
      for (int i : {0, 4}) load_transposed(buffers().planes, 8 * group + i, packed + i);
      Groups t;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        float2 vec2 = widen_pair<bf16>(packed[i]);
        t[i % 2][i / 2 * 2] = vec2.x, t[i % 2][i / 2 * 2 + 1] = vec2.y;
      }
      return t;
    };
    Accumulator<kWidth> grad{};
    projection_backward(grad, kValue, kValue);
    auto means = norm_grad().measure(grad, normaliser, p_.t.width, read);

    uint32_t line = cute::cast_smem_ptr_to_uint(buffers().planes) + transposing_offset();
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Groups dt = means.finish(grad, group, read(group));
      uint32_t packed[8];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        packed[i] = round_pair<bf16>(dt[i % 2][i / 2 * 2], dt[i % 2][i / 2 * 2 + 1]);
      }
      for (int i : {0, 4}) Sm90::store_transposed(line + (8 * group + i) * 512, packed + i);
    }
    fence_and_sync();
    if (!is_leader()) return;
    PairCoord at = coord(tile);
    cute::SM90_TMA_STORE_4D::copy(&p_.dt_map, buffers().planes, at.pair, 0, at.item, 0);
    cute::tma_store_arrive();
  }

  const BranchParams& p_;
  SharedStorage<kWidth>& shared_;
  int warpgroup_, warp_;
};

}  // namespace cudakern::trimul_grad
