// The bias pass. A warpgroup takes a patch of the bias, 64 queries by a few steps of keys, while
// the rows of one split pass. Each thread keeps its share of the patch in shared memory, and of the
// gradient in registers.
//
// A row's k and v come through the stages. So do its queries on Hopper, where a stage is a whole
// row. Elsewhere each thread loads its own, a row ahead.
#pragma once

#include "attention_grad/held.cuh"
#include "cute/arch/util.hpp"

namespace cudakern::attention_grad {

template <class Gpu>
class BiasPass {
  static constexpr bool kStagesQueries = !Gpu::kIsPortable;
  /// A product takes the steps of one load.
  static constexpr int kSteps = Gpu::kPatchSteps, kLoadSteps = Gpu::kStageSteps;
  static constexpr int kStageSteps = kStagesQueries ? kSteps : kLoadSteps;
  static constexpr int kRowStages = kSteps / kStageSteps, kLoads = kStageSteps / kLoadSteps;
  static constexpr int kLoadBytes = kLoadSteps * Gpu::kStepBytes;

  struct StagedQueries {
    alignas(Gpu::kAlignment) char queries[kPatchTiles][2][kLoadBytes];
    QueryStatistics statistics[kPatchTiles];
  };
  struct Nothing {};

 public:
  static constexpr int kWarpgroups = kPatchTiles;
  static constexpr bool kSumsBias = false;  // not as the key pass does

  struct Stage : std::conditional_t<kStagesQueries, StagedQueries, Nothing> {
    alignas(Gpu::kAlignment) char lines[kLoads][2][kLoadBytes];
    alignas(16) char masks[kLoads][kMaskTileBytes];
  };

  struct Resident {
    float4 bias[kPatchTiles][kSteps][4][kWarpgroupThreads];
  };

  CUTLASS_DEVICE BiasPass(const Params& p, int index) : p_(p), item_(p.order.item(index, 1, 1)) {
    split_ = item_.row, first_step_ = item_.query_tile % p.key_patches * kSteps;
    item_.row *= p.split_rows, item_.query_tile = item_.query_tile / p.key_patches * kPatchTiles;
    rows_ = min(p.split_rows, p.gradient.rows - item_.row);
  }

  CUTLASS_DEVICE bool next() { return false; }

  CUTLASS_DEVICE int stages() const { return rows_ * kRowStages; }

  template <class Loader>
  CUTLASS_DEVICE void load(int index, Stage& stage, Loader& loader) const {
    int row = item_.row + index / kRowStages;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      int step = index % kRowStages * kStageSteps + i * kLoadSteps;
      loader.lines(kK, item_, row, (first_step_ + step) * kStepKeys, stage.lines[i][0]);
      loader.lines(kV, item_, row, (first_step_ + step) * kStepKeys, stage.lines[i][1]);
      if (!p_.gradient.is_masked()) continue;
      loader.bytes(p_.tiles.mask_at(item_.batch, key_tile(step), row), stage.masks[i],
                   kMaskTileBytes);
    }
    if constexpr (kStagesQueries) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kPatchTiles; ++i) {
        loader.lines(kQ, item_, row, query_tile(i) * kTileQueries, stage.queries[i][0]);
        loader.lines(kDout, item_, row, query_tile(i) * kTileQueries, stage.queries[i][1]);
        loader.bytes(p_.statistics_at(item_, row, query_tile(i)), &stage.statistics[i],
                     sizeof(QueryStatistics));
      }
    }
  }

  template <class Ring>
  CUTLASS_DEVICE void run(Ring& ring, int warpgroup) const {
    Place place{item_, item_.row, query_tile(warpgroup)};
    auto& patch = ring.resident().bias[warpgroup];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) {
      patch[i / 4][i % 4][warpgroup_thread()] =
          step_in_memory(bias_at(i / 4, place), half(i / 4))[i % 4 * kWarpgroupThreads];
    }
    __syncwarp();  // the compiler does not know that load_bias() reads it

    Logits sums[kSteps] = {};
    Queries own, next;
    if (!kStagesQueries) next = queries_in_memory(place);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int row = 1; row <= rows_; ++row) {
      if (!kStagesQueries) {
        own = next, place.row += row < rows_;
        next = queries_in_memory(place);
      }
      int stage;
      CUTLASS_PRAGMA_UNROLL
      for (int first = 0; first < kSteps; first += kLoadSteps) {
        int load = first / kLoadSteps % kLoads;
        if (load == 0) stage = ring.acquire(*this);
        const Stage& staged = ring.stage(stage);
        if constexpr (kStagesQueries) {
          const auto& lines = staged.queries[warpgroup];
          if (first == 0)
            own = {Gpu::held_in(lines[0]), Gpu::held_in(lines[1]), staged.statistics[warpgroup]};
        }
        if (first == 0) own.prepare();
        cute::array<float, 16 * kLoadSteps> logits, grads;
        uint32_t lines = cute::cast_smem_ptr_to_uint(staged.lines);
        Gpu::begin(own.q, own.dout);
        Gpu::multiply_lines(own.q, lines, 2 * load * kLoadBytes, logits);
        Gpu::multiply_lines(own.dout, lines, (2 * load + 1) * kLoadBytes, grads);
        Gpu::commit();
        MaskWords masks[kLoadSteps];
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kLoadSteps; ++i) {
          masks[i] = {~0u, ~0u, ~0u, ~0u};
          uint32_t mask = cute::cast_smem_ptr_to_uint(staged.masks[load]) + threadIdx.x % 4 * 32;
          if (p_.gradient.is_masked()) load_vector(masks[i], 0, mask + 16 * half(first + i));
        }
        Gpu::wait(logits, grads);
        if (load == kLoads - 1) ring.release(stage);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kLoadSteps; ++i) {
          Logits bias =
              load_bias(cute::cast_smem_ptr_to_uint(&patch[first + i][0][warpgroup_thread()]));
          own.add(&logits[16 * i], p_.factor, bias, &grads[16 * i], masks[i], sums[first + i]);
        }
      }
    }
    if (place.tile == item_.query_tile + warpgroup) store(place, sums);
  }

 private:
  /// A thread's two queries in one row.
  struct Queries {
    typename Gpu::Held q, dout;
    PerQuery shifts, deltas, factors;

    Queries() = default;

    CUTLASS_DEVICE Queries(const typename Gpu::Held& q, const typename Gpu::Held& dout,
                           const QueryStatistics& statistics)
        : q(q), dout(dout) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        int index = QueryStatistics::index(own_position(0)) + QueryStatistics::index(8 * i);
        shifts[i] = statistics.shifts[index], deltas[i] = statistics.deltas[index];
        factors[i] = statistics.grad_factors[index];
      }
    }

    /// Once their loads have arrived.
    CUTLASS_DEVICE void prepare() {
      q = Gpu::prepared(q), dout = Gpu::prepared(dout);
      for (int i : {0, 1}) deltas[i] *= Gpu::kIsExact ? 1 : factors[i];
    }

    CUTLASS_DEVICE void add(const float* products, float factor, const Logits& bias,
                            const float* grads, const MaskWords& mask, Logits& sums) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i) {
        int own = i / 2 % 2;
        float weight = weight_of<Gpu::kIsExact>(products[i] * factor + bias[i], shifts[own]);
        // The second form has one instruction fewer, and one rounding more.
        float difference = Gpu::kIsExact ? (grads[i] - deltas[own]) * factors[own]
                                         : grads[i] * factors[own] - deltas[own];
        if (mask[i / 4] >> i % 2 * 31 & 1) sums[i] += weight * difference;
      }
    }
  };

  CUTLASS_DEVICE Queries queries_in_memory(const Place& place) const {
    const QueryStatistics* statistics = p_.statistics_at(item_, place.row, place.tile);
    __builtin_assume(__isGlobal(statistics));
    return {{p_, kQ, place}, {p_, kDout, place}, *statistics};
  }

  CUTLASS_DEVICE void store(const Place& place, const Logits (&sums)[kSteps]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      if ((first_step_ + i) * kStepKeys >= p_.gradient.keys) break;
      char* tile =
          p_.parts.data + split_ * p_.part_bytes() + (bias_at(i, place) - p_.tiles.bias.data);
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 16; j += 4) {
        step_in_memory(tile, half(i))[j / 4 * kWarpgroupThreads] = {sums[i][j], sums[i][j + 1],
                                                                    sums[i][j + 2], sums[i][j + 3]};
      }
    }
  }

  CUTLASS_DEVICE int half(int step) const { return (kSteps % 2 ? first_step_ + step : step) % 2; }

  // Past the last tile, these repeat it, and the sums are dropped.
  CUTLASS_DEVICE int key_tile(int step) const {
    return min((first_step_ + step) / 2, p_.tiles.key_tiles - 1);
  }
  CUTLASS_DEVICE int query_tile(int warpgroup) const {
    return min(item_.query_tile + warpgroup, p_.tiles.query_tiles - 1);
  }

  CUTLASS_DEVICE char* bias_at(int step, const Place& place) const {
    return p_.tiles.bias_at(p_.head_of_batch(item_), key_tile(step), place.tile);
  }

  const Params& p_;
  Item item_;
  int split_, first_step_, rows_;
};

}  // namespace cudakern::attention_grad
