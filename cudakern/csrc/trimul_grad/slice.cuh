// The sliced variant's kernel: the backward pass of sigmoid(gate) * value for a slice of 64
// channels, with the gradients of the slice's weights.
//
// A block keeps the slice's rows of both projections in shared memory, and their gradients in
// registers. Neighbouring blocks have the other slices, and find the same tiles of pairs in L2.
// Each tile takes two steps, with a block-wide barrier after each:
//
//   1. each warpgroup recomputes 32 channels' values and gates, and puts their gradients in `grads`
//   2. TMA stores those, while one warpgroup accumulates the value's weight gradient and the other
//      the gate's
//
// With D the branch's gradient, m the mask and s the gate after its sigmoid:
//
//   dvalue = D m s      dgate = dvalue * value * (1 - s)      dm = the sum of D s value
#pragma once

#include "pairwise/fragment_io.cuh"
#include "trimul_grad/sliced.hpp"
#include "trimul_grad/tiles.cuh"

namespace cudakern::trimul_grad {

template <bool kIsOutput>
struct SliceStorage {
  static constexpr int kRowsBytes = Tile<kSliceDepth>::kBytes, kStages = kIsOutput ? 2 : 3;

  struct Stage {
    char u[kRowsBytes];                               // z
    char other[kIsOutput ? kRowsBytes : kSlabBytes];  // norm_out(t); or da or db as (channel, pair)
  };

  alignas(1024) char weights[2][kRowsBytes];  // for each warpgroup: 32 values' rows, 32 gates'
  Stage stages[kStages];
  char grads[2][kSlabBytes];
  float2 biases[2][kSliceChannels / 2];
  Sm90::Barrier loaded, full[kStages];
};

/// `Dy` is the type of the output stage's upstream gradient.
template <bool kIsOutput, class Dy>
class SliceBackward {
  using Storage = SliceStorage<kIsOutput>;
  using Stage = typename Storage::Stage;
  using Rows = Tile<kSliceDepth>;
  using DyVec2 = std::conditional_t<std::is_same_v<Dy, f32>, float2, uint32_t>;
  static constexpr int kSlabs = kSliceDepth / kSlabChannels, kThreadVec2s = kGroupChannels / 4;
  static constexpr int kGateRowsOffset = kGroupChannels * kLineBytes;

 public:
  CUTLASS_DEVICE SliceBackward(const SliceParams& params, Storage& shared, int warp)
      : p_(params),
        shared_(shared),
        warpgroup_(warp / 4),
        warp_(warp % 4),
        split_(blockIdx.x / p_.slices),
        slice_(blockIdx.x % p_.slices),
        branch_(slice_ / p_.branch_slices),
        channel_(slice_ % p_.branch_slices * kSliceChannels) {}

  CUTLASS_DEVICE void run() {
    load_weights();
    Accumulator<kSliceDepth> products;
    CUTLASS_PRAGMA_UNROLL
    for (float& each : products) each = 0;
    fetch(split_);
    __syncthreads();
    shared_.loaded.wait(0);
    for (int tile = split_, iteration = 0; tile < p_.band.tiles; tile += p_.splits, ++iteration) {
      int stage = iteration % Storage::kStages;
      shared_.full[stage].wait(iteration / Storage::kStages % 2);
      gate_backward(tile, shared_.stages[stage]);
      cutlass::arch::fence_view_async_shared();
      __syncthreads();
      if (thread_index() == 0) store(tile);
      fetch(tile + p_.splits);
      if (p_.products.data) accumulate_tile(shared_.stages[stage], products);
      if (thread_index() == 0) cute::tma_store_wait<0>();
      __syncthreads();
      if (thread_index() == 0) request(tile + Storage::kStages * p_.splits, stage);
    }
    if (p_.products.data) write(products);
  }

 private:
  /// The last band's padding repeats the last tile, with a mask of zeros.
  CUTLASS_DEVICE int in_grid(int tile) const { return p_.band.index * p_.band.tiles + tile; }

  CUTLASS_DEVICE PairCoord coord(int tile) const {
    return {p_.band.grid, min(in_grid(tile), p_.band.grid.tiles - 1), warp_};
  }

  static CUTLASS_DEVICE void load(const CUtensorMap& map, Sm90::Barrier& barrier, char* to, int x,
                                  int y, int z, uint64_t policy = sm90::kEvictNormal) {
    cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), policy, to, x, y, z,
                                 0);
  }

  /// Starts loading the weights and the first tiles, and copies the biases.
  CUTLASS_DEVICE void load_weights() const {
    int thread = thread_index();
    if (thread == 0) {
      shared_.loaded.arrive_and_expect_tx(sizeof(shared_.weights));
      for (int i = 0; i < 4 * kSlabs; ++i) {
        int projection = i % 2, group = i / 2 % 2, slab = i / 4;
        load(p_.weights_maps[projection], shared_.loaded,
             shared_.weights[group] + slab * kSlabBytes + projection * kGateRowsOffset,
             slab * kSlabChannels, channel_ + group * kGroupChannels, branch_);
      }
      for (int i = 0; i < Storage::kStages; ++i) request(split_ + i * p_.splits, i);
    }
    if (int projection = thread / kSliceChannels, row = thread % kSliceChannels; projection < 2) {
      const float* branch_biases = reinterpret_cast<const float*>(p_.biases[projection].data) +
                                   branch_ * round_up(p_.width, kThreadChannels);
      reinterpret_cast<float*>(shared_.biases[projection])[row] =
          channel_ + row < p_.width ? branch_biases[channel_ + row] : 0;
    }
  }

  CUTLASS_DEVICE void request(int tile, int stage) const {
    if (tile >= p_.band.tiles) return;
    Stage& to = shared_.stages[stage];
    Sm90::Barrier& full = shared_.full[stage];
    full.arrive_and_expect_tx(sizeof(Stage));
    CUTLASS_PRAGMA_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      int channel = slab * kSlabChannels, pair = tile * kTilePairs, offset = slab * kSlabBytes;
      load(p_.rows_maps[kGate], full, to.u + offset, channel, pair, 0);
      if (kIsOutput) load(p_.rows_maps[kValue], full, to.other + offset, channel, pair, 0);
    }
    if (kIsOutput) return;
    PairCoord at = coord(tile);
    load(p_.planes_maps[branch_], full, to.other, at.pair, channel_, at.item, sm90::kEvictFirst);
  }

  CUTLASS_DEVICE DyVec2 load_vec2(const PairTensor& pairs, const PairCoord& at, int vec2) const {
    const char* pair = pairs.data + at.offset(p_.band.grid, pairs, pair_in_warp(vec2 % 2));
    __builtin_assume(__isGlobal(pair));
    int channel = channel_ + warpgroup_ * kGroupChannels + position_of(vec2);
    return reinterpret_cast<const DyVec2*>(pair)[min(channel, p_.width - 2) / 2];
  }

  static CUTLASS_DEVICE float2 widened(float2 vec2) { return vec2; }
  static CUTLASS_DEVICE float2 widened(uint32_t vec2) { return widen_pair<bf16>(vec2); }

  /// Starts the loads that TMA cannot do: the mask of one of the warp's pairs, or dy.
  CUTLASS_DEVICE void fetch(int tile) {
    if (tile >= p_.band.tiles) return;
    PairCoord at = coord(tile);
    if constexpr (kIsOutput) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kThreadVec2s; ++i) dy_[i] = load_vec2(p_.dy, at, i);
    } else {
      mask_ = PendingLoad(p_.mask, at.offset(p_.band.grid, p_.mask, thread_index() % kWarpPairs));
    }
  }

  /// The warpgroup's values, and then its gates.
  CUTLASS_DEVICE Accumulator<2 * kGroupChannels> project(const Stage& stage) const {
    Accumulator<2 * kGroupChannels> accumulator;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kThreadVec2s; ++i) {
      int position = warpgroup_ * kGroupChannels + position_of(i % kThreadVec2s);
      float2 bias = shared_.biases[i / kThreadVec2s][position / 2];
      accumulator[2 * i] = bias.x, accumulator[2 * i + 1] = bias.y;
    }
    auto issue = [&] {
      const char* weights = shared_.weights[warpgroup_];
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < kSliceDepth / kDepth; ++k) {
        if constexpr (kIsOutput) {
          auto* by_projection = reinterpret_cast<Accumulator<kGroupChannels>*>(&accumulator);
          by_projection[kValue].add(Rows(stage.other).k_major(k), Rows(weights).k_major(k));
          by_projection[kGate].add(Rows(stage.u).k_major(k),
                                   Rows(weights + kGateRowsOffset).k_major(k));
        } else {
          accumulator.add(Rows(stage.u).k_major(k), Rows(weights).k_major(k));
        }
      }
    };
    multiply(issue, NoOp{}, accumulator);
    return accumulator;
  }

  /// Four of the thread's vec2s of D, starting at `first`. Channels past the width are zero.
  CUTLASS_DEVICE void read_upstream(int tile, const Stage& stage, int first,
                                    float2 (&to)[4]) const {
    uint32_t packed[4];
    if constexpr (!kIsOutput)
      load_transposed(stage.other, warpgroup_ * kThreadVec2s + first, packed);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      to[i] = kIsOutput ? widened(dy_[first + i]) : widened(packed[i]);
      if (kIsOutput && p_.dropout.data) {
        float2 factors = widened(load_vec2(p_.dropout, coord(tile), first + i));
        to[i] = {to[i].x * factors.x, to[i].y * factors.y};
      }
      int channel = channel_ + warpgroup_ * kGroupChannels + position_of(first + i);
      if (kIsOutput && channel >= p_.width) to[i] = {};
    }
  }

  CUTLASS_DEVICE void gate_backward(int tile, const Stage& stage) {
    Accumulator<2 * kGroupChannels> accumulator = project(stage);
    float mask = !kIsOutput && p_.mask.data ? mask_.value(p_.mask) : 1, of_mask[2] = {};
    bool is_inside = coord(tile).is_inside(p_.band.grid, thread_index() % kWarpPairs);
    if (!is_inside || in_grid(tile) >= p_.band.grid.tiles) mask = 0;
    float masks[] = {__shfl_sync(~0u, mask, pair_in_warp(0)),
                     __shfl_sync(~0u, mask, pair_in_warp(1))};

    SharedFragment grads(shared_.grads[kValue]);
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kThreadVec2s; first += 4) {
      float2 upstream[4];
      read_upstream(tile, stage, first, upstream);
      uint32_t found[2][4];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        float of[2][2];
        for (int j : {0, 1}) {
          int index = 2 * (first + i) + j;
          float gate_value = sigmoid(accumulator[2 * kThreadVec2s + index]), m = masks[i % 2];
          float gated = (j ? upstream[i].y : upstream[i].x) * gate_value;
          float product = gated * accumulator[index];
          of_mask[i % 2] += product;
          of[kValue][j] = gated * m, of[kGate][j] = product * (m - m * gate_value);
          for (int projection : {kValue, kGate})
            bias_sums_[projection][index / 4 * 2 + j] += of[projection][j];
        }
        for (int projection : {kValue, kGate})
          found[projection][i] = round_pair<bf16>(of[projection][0], of[projection][1]);
      }
      for (int projection : {kValue, kGate}) {
        grads.store(warpgroup_ * kThreadVec2s + first, found[projection], projection * kSlabBytes);
      }
    }
    if (!kIsOutput && p_.mask_terms.data) write_mask_terms(tile, of_mask);
  }

  CUTLASS_DEVICE void write_mask_terms(int tile, const float (&own)[2]) const {
    int groups = ceil_div(p_.width, kGroupChannels), group = channel_ / kGroupChannels + warpgroup_;
    float* terms = reinterpret_cast<float*>(p_.mask_terms.data) + tile * kTilePairs +
                   (branch_ * groups + group) * p_.band.pairs() + warp_ * kWarpPairs;
    for (int i : {0, 1}) {
      float term = sum_over_lanes<4>(own[i]);
      if (quad_lane() == 0 && group < groups) terms[pair_in_warp(i)] = term;
    }
  }

  CUTLASS_DEVICE void store(int tile) const {
    for (int projection : {kValue, kGate}) {
      cute::SM90_TMA_STORE_4D::copy(&p_.grads_maps[projection], shared_.grads[projection], channel_,
                                    tile * kTilePairs, branch_, 0);
    }
    cute::tma_store_arrive();
  }

  CUTLASS_DEVICE void accumulate_tile(const Stage& stage,
                                      Accumulator<kSliceDepth>& products) const {
    auto issue = [&] {
      Tile<kSliceChannels> grad(shared_.grads[warpgroup_]);
      Rows rows(kIsOutput && warpgroup_ == kValue ? stage.other : stage.u);
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < kTilePairs / kDepth; ++k)
        products.add(grad.mn_major(k), rows.mn_major(k));
    };
    multiply(issue, NoOp{}, products);
  }

  CUTLASS_DEVICE void add_to(float2* sum, float2 own) const {
    accumulate(sum, own, p_.band.index == 0);
  }

  CUTLASS_DEVICE void write(const Accumulator<kSliceDepth>& products) const {
    auto first_row = [&](int part, int projection) {
      return ((part * 2 + projection) * p_.slices + slice_) * kSliceChannels;
    };
    int row = first_row(split_, warpgroup_) + warp_ * 16 + pair_in_warp(0);
    auto* matrix = reinterpret_cast<float2*>(p_.products.data) + row * (kSliceDepth / 2);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSliceDepth / 4; ++i) {
      add_to(matrix + (i % 2 * 8 * kSliceDepth + position_of(i)) / 2,
             {products[2 * i], products[2 * i + 1]});
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kThreadVec2s; i += 2) {
      int projection = i / kThreadVec2s, vec2 = i % kThreadVec2s;
      float2 sum{bias_sums_[projection][vec2], bias_sums_[projection][vec2 + 1]};
      for (int step : {4, 8, 16}) {
        sum.x += __shfl_xor_sync(~0u, sum.x, step), sum.y += __shfl_xor_sync(~0u, sum.y, step);
      }
      int at = first_row(4 * split_ + warp_, projection) + warpgroup_ * kGroupChannels +
               position_of(vec2);
      if (pair_in_warp(0) == 0) add_to(reinterpret_cast<float2*>(p_.bias_sums.data) + at / 2, sum);
    }
  }

  const SliceParams& p_;
  Storage& shared_;
  const int warpgroup_, warp_, split_, slice_, branch_, channel_;
  PendingLoad mask_;
  DyVec2 dy_[kThreadVec2s];
  float bias_sums_[2][kThreadVec2s] = {};
};

template <bool kIsOutput, class Dy>
__global__ void __launch_bounds__(Sliced::kThreads, 1)
    slice_kernel(const __grid_constant__ SliceParams p) {
  auto& shared = shared_memory<SliceStorage<kIsOutput>>();
  if (threadIdx.x == 0) {
    shared.loaded.init(1);
    for (Sm90::Barrier& full : shared.full) full.init(1);
    Sm90::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  SliceBackward<kIsOutput, Dy>(p, shared, cutlass::canonical_warp_idx_sync()).run();
}

template <int kWidth, int kSharedBytes>
const Kernel& sliced_kernel() {
  static_assert(kWidth == kSliceDepth, "a slice spans all the channels");
  static_assert(std::max(sizeof(SliceStorage<false>), sizeof(SliceStorage<true>)) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernels");
  static const Entry project(slice_kernel<false, bf16>, kSharedBytes),
      output(slice_kernel<true, bf16>, kSharedBytes),
      output_f32(slice_kernel<true, f32>, kSharedBytes);
  static const Sliced kernel(project, output, output_f32);
  return kernel;
}

}  // namespace cudakern::trimul_grad
