// One consumer warpgroup's pass over the keys, for one query tile of several rows.
//
// It goes through the steps, and within a step through its rows. While it exponentiates one row's
// logits, the tensor cores compute the next row's, and multiply the previous row's weights by v.
// ptxas serialises the wgmmas if one is in flight across a branch, so each turn ends by waiting.
#pragma once

#include "attention/softmax.cuh"
#include "attention/wgmma_ring.cuh"
#include "cute/arch/copy_sm75.hpp"
#include "cute/tensor.hpp"

namespace cudakern::attention {

template <class Element, class Ring, int kRows>
class WarpgroupRows {
  static constexpr int kWidth = Ring::kWidth, kDepthSteps = kWidth / 16;
  static constexpr int kStepBytes = Ring::kRowBytes / 2;
  static_assert(kRows % 2 == 0, "the rows alternate between two sets of registers");

  /// The weighted sums of a thread's channels, and then each query's total weight, twice.
  using Sums = cute::array<float, kWidth / 2 + 4>;
  using Weights = cute::array<uint32_t, 8>;

 public:
  static constexpr bool kMayOmitShifts = std::is_same_v<Element, bf16>;

  /// Takes the stage with the queries. `row` and `tile` count within the item.
  CUTLASS_DEVICE WarpgroupRows(const Params& p, Ring& ring, int row, int tile)
      : p_(p), ring_(ring), row_(row), tile_(tile), held_(ring.acquire()), steps_(p.steps) {
    int line = threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 16;
    int swizzle = line * Ring::kLineBytes / 128 % (Ring::kLineBytes / 16);
    uint32_t first = ring.address(held_) + tile * Ring::kRowsBytes + row * Ring::kRowBytes +
                     line * Ring::kLineBytes;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows * kDepthSteps; ++i) {
      int vector = (i % kDepthSteps * 2 + threadIdx.x / 16 % 2) ^ swizzle;
      auto* from = static_cast<const cute::uint128_t*>(
          __cvta_shared_to_generic(first + i / kDepthSteps * Ring::kRowBytes + 16 * vector));
      uint32_t* to = &q_[i / kDepthSteps][i % kDepthSteps * 4];
      cute::SM75_U32x4_LDSM_N::copy(*from, to[0], to[1], to[2], to[3]);
    }
    if (!p.attention.is_masked()) return;
    auto* summaries = reinterpret_cast<const RowSummary*>(ring.mask(held_)) + row;
    RowSummary own = summaries[threadIdx.x % kRows];
    steps_ = __reduce_max_sync(~0u, own.steps);
    has_holes_ = __any_sync(~0u, own.has_holes || own.steps < steps_);
    has_hidden_row_ = __any_sync(~0u, own.steps == 0);
  }

  /// Whether a row keeps no key. Its logits are all alike and very low, so they need a shift.
  CUTLASS_DEVICE bool has_hidden_row() const { return has_hidden_row_; }

  /// Takes and releases the item's other stages.
  CUTLASS_DEVICE void attend(bool is_shifted) {
    if (!kMayOmitShifts || is_shifted) {
      steps_ = p_.steps;  // a masked key counts if the other logits are as low
      pass<true, false>();
    } else if (has_holes_) {
      pass<false, true>();
    } else {
      pass<false, false>();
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
      holds &= total >= 0x1p-80f && total <= 0x1p120f && size < INFINITY &&
               (total >= 1 || size >= 0x1p-110f);
    }
    return holds;
  }

  /// `first` has this warpgroup's first row and its tile.
  CUTLASS_DEVICE void store(const Item& first) const {
    const Attention& a = p_.attention;
    int query = first.query_tile * kTileQueries + threadIdx.x % kWarpgroupThreads / 32 * 16 +
                threadIdx.x % 32 / 4;
    int channel = threadIdx.x % 4 * 2;
    char* out = a.out.data + a.out.offset(first.batch, first.row, first.head, query) +
                channel * sizeof(Element);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const float* own = &sums_[i / 2][i % 2 * 2];
      float factor = __fdividef(1, own[kWidth / 2]);
      auto* to = reinterpret_cast<uint32_t*>(out + i / 2 * a.out.row + i % 2 * 8 * a.out.position);
      int width = first.row + i / 2 < a.rows && query + i % 2 * 8 < a.queries ? a.width : 0;
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < kWidth / 2; j += 4) {
        if (2 * j + channel < width)
          to[j] = round_pair<Element>(own[j] * factor, own[j + 1] * factor);
      }
    }
  }

 private:
  template <int kColumns, cute::GMMA::Major kMajor, size_t... kEach>
  static CUTLASS_DEVICE void wgmma(const uint32_t* a, uint64_t b, float* sums, bool adds,
                                   std::index_sequence<kEach...>) {
    using namespace cute;
    using Op =
        decltype(GMMA::rs_op_selector<Element, Element, float, Shape<_64, Int<kColumns>, _16>,
                                      GMMA::Major::K, kMajor>());
    Op::fma(a[0], a[1], a[2], a[3], b, sums[kEach]...,
            adds ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero);
  }

  /// Keeps the compiler from moving the registers' uses across this point.
  template <class... Arrays>
  static CUTLASS_DEVICE void pin(Arrays&... arrays) {
    auto one = [](auto& array) {
      CUTLASS_PRAGMA_UNROLL
      for (auto& each : array) cute::warpgroup_fence_operand(each);
    };
    (one(arrays), ...);
  }

  /// The address of this warpgroup's first row of keys.
  CUTLASS_DEVICE uint32_t keys_in(int stage) const {
    return ring_.address(stage) + row_ * Ring::kRowBytes;
  }

  CUTLASS_DEVICE void multiply_keys(int row, uint32_t keys, int half, Logits& logits) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kDepthSteps; ++i) {
      uint64_t b = Ring::keys_descriptor(keys, row * Ring::kRowBytes + half * kStepBytes + 32 * i);
      wgmma<kStepKeys, cute::GMMA::Major::K>(&q_[row][4 * i], b, logits.data(), i > 0,
                                             std::make_index_sequence<16>{});
    }
  }

  CUTLASS_DEVICE void multiply_values(int row, uint32_t keys, int half, const Weights& weights) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      int offset =
          Ring::kValues + row * Ring::kRowBytes + half * kStepBytes + i * 16 * Ring::kLineBytes;
      wgmma<kWidth + 8, cute::GMMA::Major::MN>(
          &weights[4 * i], ring_.values_descriptor(keys, offset), sums_[row].data(), true,
          std::make_index_sequence<kWidth / 2 + 4>{});
    }
  }

  /// With kClearsHoles, the masked keys' weights are cleared once they are rounded.
  template <bool kIsShifted, bool kClearsHoles>
  CUTLASS_DEVICE void pass() {
    Logits logits[2];
    Weights weights[2] = {};
    Shifts shifts[kRows];
    CUTLASS_PRAGMA_UNROLL
    for (Sums& each : sums_) each = {};
    uint32_t own_bias = ring_.address(0) + Ring::kBias + tile_ * kBiasTileBytes +
                        threadIdx.x % kWarpgroupThreads * 16;
    uint32_t own_mask =
        cute::cast_smem_ptr_to_uint(ring_.mask(0)) + row_ * kMaskTileBytes + threadIdx.x % 4 * 32;
    asm volatile("" : "+r"(own_bias), "+r"(own_mask));  // otherwise each step would compute them

    int stage = ring_.acquire(), next = stage;
    cute::warpgroup_arrive();
    multiply_keys(0, keys_in(stage), 0, logits[0]);
    cute::warpgroup_commit_batch(), cute::warpgroup_wait<0>();
    pin(logits[0]);
    // The keys of the weights that wait in weights[1]. At first those are zeros.
    uint32_t waiting = keys_in(stage);

    // Takes one half of the stage. Gives whether any keys remain.
    int remaining = steps_;
    auto step = [&](int half) {
      Logits bias = load_bias(own_bias + stage * Ring::kStageBytes + half * (kBiasTileBytes / 2));
      --remaining;
      CUTLASS_PRAGMA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Logits &own = logits[row % 2], &coming = logits[(row + 1) % 2];
        Sums& previous = sums_[(row + kRows - 1) % kRows];
        MaskWords mask;
        auto load_mask = [&] {
          load_vector(mask, 0,
                      own_mask + stage * Ring::kMaskBytes + row * kMaskTileBytes + 16 * half);
        };
        if constexpr (kIsShifted) {
          add_bias(own, p_.factor, bias);
          if (p_.attention.is_masked()) load_mask(), apply_mask(own, mask);
          shifts[row].cover(own, [&](PerQuery factors) { scale_by_query(sums_[row], factors); });
        }
        bool is_last_row = row == kRows - 1;
        if (is_last_row && half == 1 && remaining > 0) next = ring_.acquire();

        pin(previous, weights[(row + 1) % 2]);
        cute::warpgroup_arrive();
        multiply_keys((row + 1) % kRows, keys_in(is_last_row ? next : stage),
                      is_last_row ? 1 - half : half, coming);
        row > 0 ? multiply_values(row - 1, keys_in(stage), half, weights[(row + 1) % 2])
                : multiply_values(kRows - 1, waiting, 0, weights[1]);
        cute::warpgroup_commit_batch();

        if constexpr (kClearsHoles) load_mask();
        kIsShifted ? shifts[row].subtract_from(own) : add_bias(own, p_.factor, bias);
        exponentiate(own);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8; ++i) {
          weights[row % 2][i] =
              round_pair<Element>(own[2 * i], own[2 * i + 1]) & (kClearsHoles ? mask[i / 2] : ~0u);
        }
        pin(weights[row % 2]);
        cute::warpgroup_wait<0>();
        pin(coming, previous, weights[(row + 1) % 2]);
        if (row == 0 && half == 0) ring_.release(held_), held_ = stage;
      }
      waiting = keys_in(stage) + half * kStepBytes;
      return remaining > 0;
    };
    while (step(0) && step(1)) stage = next;

    pin(sums_[kRows - 1], weights[1]);
    cute::warpgroup_arrive();
    multiply_values(kRows - 1, waiting, 0, weights[1]);
    cute::warpgroup_commit_batch(), cute::warpgroup_wait<0>();
    pin(sums_[kRows - 1]);
    ring_.release(held_);
  }

  const Params& p_;
  Ring& ring_;
  int row_, tile_;
  int held_;  // the oldest stage that is not yet released
  int steps_;
  bool has_holes_ = false, has_hidden_row_ = false;
  cute::array<uint32_t, 4 * kDepthSteps> q_[kRows];
  Sums sums_[kRows];
};

}  // namespace cudakern::attention
