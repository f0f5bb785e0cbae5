// One consumer warpgroup's pass over the keys, for one query tile of several rows.
//
// It goes through the steps, and within a step through its rows. A turn issues this row's product
// with k and the previous row's with v, waits for both, and exponentiates. The other warpgroups
// fill the wait. Overlapping the two within a warpgroup takes more registers, and was no faster.
#pragma once

#include "attention/fused.hpp"
#include "attention/wgmma_ring.cuh"
#include "pairwise/fragment.cuh"

namespace cudakern::attention {

/// Where an item's results go, and how many rows and queries there are from its first ones on.
struct alignas(16) Destination {
  char* out;
  int rows, queries;
};

enum class Mode {
  plain,    // no shift, and no masked key before the last kept one
  holes,    // no shift. The masked keys' weights are cleared once they are rounded
  shifted,  // exact for any logits
};

template <class Element, class Ring, int kRows>
class WarpgroupRows {
  static constexpr int kWidth = Ring::kWidth, kDepthSteps = Ring::kLineBytes / 32;
  static constexpr bool kIsTf32 = Ring::kIsTf32;
  static constexpr int kStepBytes = Ring::kRowBytes / 2;

  using Lines = WgmmaLines<Element, kWidth>;
  /// The weighted sums of a thread's channels, and then each query's total weight, twice.
  using Sums = cute::array<float, kWidth / 2 + 4>;
  using Weights = cute::array<uint32_t, 4 * sizeof(Element)>;

 public:
  /// `stage` has the queries. `row` and `tile` count within the item.
  CUTLASS_DEVICE WarpgroupRows(const Params& p, Ring& ring, int stage, int row, int tile)
      : p_(p), ring_(ring), row_(row), tile_(tile), held_(stage), steps_(p.steps) {
    uint32_t first = ring.address(held_) + tile * Ring::kRowsBytes + row * Ring::kRowBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows; ++i) Lines::load_held(first + i * Ring::kRowBytes, q_[i].data());
    cutlass::arch::fence_view_async_shared();  // TMA will overwrite what ldmatrix read
    if (!p.attention.is_masked()) return;
    auto* summaries = reinterpret_cast<const RowSummary*>(ring.mask(held_)) + row;
    RowSummary own = summaries[threadIdx.x % kRows];
    steps_ = __reduce_max_sync(~0u, own.steps);
    has_holes_ = __any_sync(~0u, own.has_holes || own.steps < steps_);
    hidden_rows_ = __ballot_sync(~0u, own.steps == 0);
  }

  /// The fastest mode that suits the mask. If a row keeps no key, its logits are all very low.
  CUTLASS_DEVICE Mode mode() const {
    return hidden_rows_ ? Mode::shifted : has_holes_ ? Mode::holes : Mode::plain;
  }

  /// Takes and releases the item's other stages.
  template <Mode kMode>
  CUTLASS_DEVICE void attend() {
    if constexpr (kMode == Mode::shifted) {
      steps_ = p_.steps;  // a masked key counts if the others are as low
      // A hidden row must not depend on its q, which the keys past the last one would read.
      CUTLASS_PRAGMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (hidden_rows_ >> row & 1) q_[row] = {};
      }
    }
    run<kMode>();
    CUTLASS_PRAGMA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (kMode == Mode::shifted && p_.attention.lengths.data && hidden_rows_ >> row & 1) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kWidth / 2; ++i) sums_[row][i] = 0;
      }
    }
    ring_.skip(p_.tiles.key_tiles - (steps_ + 1) / 2);
  }

  /// Whether sums without a shift are as accurate as those with one. No weight or product has
  /// overflowed, the weights that underflowed are negligible, and so are the products.
  CUTLASS_DEVICE bool is_in_range() const {
    bool holds = true;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const float* own = &sums_[i / 2][i % 2 * 2];
      float total = own[kWidth / 2], size = 0;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kWidth / 2; j += 4) size += fabsf(own[j]) + fabsf(own[j + 1]);
      holds &= (total >= 0x1p-80f) & (total <= 0x1p120f) & (size < INFINITY) &
               ((total >= 1) | (size >= 0x1p-110f));
    }
    return holds;
  }

  CUTLASS_DEVICE void store(const Destination& item) const {
    const Attention& a = p_.attention;
    unsigned query =
        tile_ * kTileQueries + threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
    int channel = threadIdx.x % 4 * 2;
    char* out = item.out + row_ * a.out.row + query * a.out.position + channel * sizeof(Element);
    __builtin_assume(__isGlobal(out));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const float* own = &sums_[i / 2][i % 2 * 2];
      float factor = reciprocal(own[kWidth / 2]);
      using Pair = AlignedVector<Element, 2>;
      auto* to = reinterpret_cast<Pair*>(out + i / 2 * a.out.row + i % 2 * 8 * a.out.position);
      int width = row_ + i / 2 < item.rows && query + i % 2 * 8 < item.queries ? a.width : 0;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kWidth / 2; j += 4) {
        if (2 * j + channel < width) to[j] = Pair::round({own[j] * factor, own[j + 1] * factor});
      }
    }
  }

 private:
  /// The address of this warpgroup's first row of keys.
  CUTLASS_DEVICE uint32_t keys_in(int stage) const {
    return ring_.address(stage) + row_ * Ring::kRowBytes;
  }

  CUTLASS_DEVICE void multiply_keys(int row, uint32_t keys, int half, Logits& logits) const {
    Lines::multiply(q_[row].data(), keys, row * Ring::kRowBytes + half * kStepBytes, logits);
  }

  /// The same for its values, in one half of the stage.
  CUTLASS_DEVICE uint32_t values_in(int stage, int half) const {
    return ring_.address(stage) + Ring::kValues + (2 * row_ + half) * (Ring::kValueRowBytes / 2);
  }

  CUTLASS_DEVICE void multiply_values(int row, uint32_t values, const Weights& weights) {
    Lines::add_weighted(weights.data(), values, row * Ring::kValueRowBytes, ring_.ones(),
                        sums_[row]);
  }

  /// The tensor cores truncate to TF32, which the total weight shares, so it leaves no bias.
  template <bool kClearsHoles>
  static CUTLASS_DEVICE void round(const Logits& exact, const MaskWords& mask, Weights& weights) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * sizeof(Element); ++i) {
      if constexpr (kIsTf32) {
        weights[i] = __float_as_uint(exact[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
        if (kClearsHoles) weights[i] &= __byte_perm(mask[i / 4], 0, i / 2 % 2 ? 0x3232 : 0x1010);
      } else {
        weights[i] = round_pair<Element>(exact[2 * i], exact[2 * i + 1]);
        if (kClearsHoles) weights[i] &= mask[i / 2];
      }
    }
  }

  /// What a pass keeps from one turn to the next.
  struct Pass {
    uint32_t own_bias, own_mask;  // this thread's addresses in the first stage
    int stage, remaining;
    uint32_t waiting;  // the values for the last row's weights
    Weights weights{};
    Logits bias;
    Shifts<> shifts[kRows];
  };

  template <Mode kMode>
  CUTLASS_DEVICE void run() {
    CUTLASS_PRAGMA_UNROLL
    for (int row = 0; row < kRows; ++row) sums_[row] = {};
    Pass pass;
    pass.own_bias = ring_.address(0) + Ring::kBias + tile_ * kBiasTileBytes +
                    threadIdx.x % kWarpgroupThreads * 16;
    pass.own_mask =
        cute::cast_smem_ptr_to_uint(ring_.mask(0)) + row_ * kMaskTileBytes + threadIdx.x % 4 * 32;
    asm volatile("" : "+r"(pass.own_bias), "+r"(pass.own_mask));  // or each step would compute them
    pass.stage = ring_.acquire(), pass.remaining = steps_;
    pass.waiting = values_in(pass.stage, 0);  // the first weights are zeros
    while (step<kMode, 0>(pass) && step<kMode, 1>(pass)) pass.stage = ring_.acquire();

    pin(sums_[kRows - 1], pass.weights);
    cute::warpgroup_arrive();
    multiply_values(kRows - 1, pass.waiting, pass.weights);
    cute::warpgroup_commit_batch(), cute::warpgroup_wait<0>();
    pin(sums_[kRows - 1]);
    ring_.release(held_);
  }

  /// Takes one half of a stage, from row kRow on. Gives whether any keys remain.
  template <Mode kMode, int kHalf, int kRow = 0>
  CUTLASS_DEVICE bool step(Pass& pass) {
    constexpr int kPrevious = (kRow + kRows - 1) % kRows;
    uint32_t keys = keys_in(pass.stage), values = values_in(pass.stage, kHalf);
    Logits logits;
    pin(sums_[kPrevious], pass.weights);
    cute::warpgroup_arrive();
    multiply_keys(kRow, keys, kHalf, logits);
    multiply_values(kPrevious, kRow > 0 ? values : pass.waiting, pass.weights);
    cute::warpgroup_commit_batch();

    MaskWords mask;
    uint32_t mask_at =
        pass.own_mask + pass.stage * Ring::kMaskBytes + kRow * kMaskTileBytes + 16 * kHalf;
    if (kRow == 0 || kMode == Mode::shifted) {  // the shifts leave no registers in which to keep it
      pass.bias =
          load_bias(pass.own_bias + pass.stage * Ring::kStageBytes + kHalf * kBiasTileBytes / 2);
    }
    if (kMode == Mode::holes) load_vector(mask, 0, mask_at);
    cute::warpgroup_wait<0>();
    pin(logits, sums_[kPrevious], pass.weights);
    if (kRow == 0 && kHalf == 0) ring_.release(held_), held_ = pass.stage;

    add_bias(logits, p_.factor, pass.bias);
    if constexpr (kMode == Mode::shifted) {
      if (p_.attention.is_masked()) load_vector(mask, 0, mask_at), apply_mask(logits, mask);
      pass.shifts[kRow].cover(logits,
                              [&](PerQuery factors) { scale_by_query(sums_[kRow], factors); });
      pass.shifts[kRow].subtract_from(logits);
    }
    exponentiate(logits);
    round<kMode == Mode::holes>(logits, mask, pass.weights);
    if constexpr (kRow + 1 < kRows) {
      return step<kMode, kHalf, kRow + 1>(pass);
    } else {
      pass.waiting = values;
      return --pass.remaining > 0;
    }
  }

  const Params& p_;
  Ring& ring_;
  int row_, tile_;
  int held_;  // the oldest stage that is not yet released
  int steps_;
  bool has_holes_ = false;
  unsigned hidden_rows_ = 0;  // a bit for each
  cute::array<uint32_t, 4 * kDepthSteps> q_[kRows];
  Sums sums_[kRows];
};

}  // namespace cudakern::attention
