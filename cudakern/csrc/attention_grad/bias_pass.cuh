// The bias pass. A warpgroup takes a patch of the bias, 64 queries by a few steps of keys, while
// the rows of one split pass. Each thread keeps its share of the patch in shared memory, and of the
// gradient in registers.
//
// A row's k and v come through the stages. Its q, dout and statistics are loaded a row ahead.
#pragma once

#include "attention_grad/held.cuh"
#include "cute/arch/util.hpp"

namespace cudakern::attention_grad {

template <class Gpu>
class BiasPass {
  static constexpr int kSteps = Gpu::kPatchSteps, kStageSteps = Gpu::kStageSteps;
  static constexpr int kRowStages = kSteps / kStageSteps;
  static_assert(kSteps % kStageSteps == 0, "a row takes whole stages");

 public:
  struct Stage {
    alignas(Gpu::kAlignment) char lines[2][kStageSteps * Gpu::kStepBytes];
    alignas(16) char mask[kMaskTileBytes];
  };

  struct Resident {
    float4 bias[kBlockTiles][kSteps][4][kWarpgroupThreads];
  };

  CUTLASS_DEVICE BiasPass(const Params& p, int index) : p_(p), item_(p.order.item(index, 1, 1)) {
    split_ = item_.row, first_step_ = item_.query_tile % p.key_patches * kSteps;
    item_.row *= p.split_rows, item_.query_tile = item_.query_tile / p.key_patches * kBlockTiles;
    rows_ = min(p.split_rows, p.gradient.rows - item_.row);
  }

  CUTLASS_DEVICE int stages() const { return rows_ * kRowStages; }

  template <class Loader>
  CUTLASS_DEVICE void load(int index, Stage& stage, Loader& loader) const {
    int row = item_.row + index / kRowStages, step = index % kRowStages * kStageSteps;
    loader.lines(kK, item_, row, (first_step_ + step) * kStepKeys, stage.lines[0]);
    loader.lines(kV, item_, row, (first_step_ + step) * kStepKeys, stage.lines[1]);
    if (!p_.gradient.is_masked()) return;
    loader.bytes(p_.tiles.mask_at(item_.batch, key_tile(step), row), stage.mask, kMaskTileBytes);
  }

  template <class Ring>
  CUTLASS_DEVICE void run(Ring& ring, int warpgroup) const {
    Place place{item_, item_.row, item_.query_tile + warpgroup};
    Logits sums[kSteps] = {};
    auto& patch = ring.resident().bias[warpgroup];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) {
      patch[i / 4][i % 4][warpgroup_thread()] =
          step_in_memory(bias_at(i / 4, place), half(i / 4))[i % 4 * kWarpgroupThreads];
    }
    __syncwarp();  // the compiler does not know that load_bias() reads it

    QueryPointers pointers(p_, place);
    Queries next(p_, pointers);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int row = 1; row <= rows_; ++row) {
      Queries own = next;
      own.q = Gpu::prepared(own.q), own.dout = Gpu::prepared(own.dout);
      for (int i : {0, 1}) own.deltas[i] *= -own.factors[i];
      if (row < rows_) pointers.advance(p_);
      next = Queries(p_, pointers);
      int stage;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        if (i % kStageSteps == 0) stage = ring.acquire(*this);
        uint32_t first = ring.address(stage), keys = first + i % kStageSteps * Gpu::kStepBytes;
        Logits logits, grads;
        Gpu::begin(own.q, own.dout);
        Gpu::multiply_lines(own.q, keys, logits);
        Gpu::multiply_lines(own.dout, keys + kStageSteps * Gpu::kStepBytes, grads);
        Gpu::commit();
        Logits bias = load_bias(cute::cast_smem_ptr_to_uint(&patch[i][0][warpgroup_thread()]));
        MaskWords mask{~0u, ~0u, ~0u, ~0u};
        if (p_.gradient.is_masked()) {
          load_vector(mask, 0, first + offsetof(Stage, mask) + threadIdx.x % 4 * 32 + 16 * half(i));
        }
        Gpu::wait(logits, grads);
        if (i % kStageSteps == kStageSteps - 1) ring.release(stage);
        add_bias(logits, p_.factor, bias);
        own.add(logits, grads, mask, sums[i]);
      }
    }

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

 private:
  struct QueryPointers {
    LinePointers q, dout;
    const QueryStatistics* statistics;  // moved to this thread's first query

    CUTLASS_DEVICE QueryPointers(const Params& p, const Place& place)
        : q(p, kQ, place), dout(p, kDout, place) {
      const float* first = p.statistics_at(place.item, place.row, place.tile)->shifts;
      statistics =
          reinterpret_cast<const QueryStatistics*>(first + QueryStatistics::index(own_position(0)));
    }

    /// To the next row.
    CUTLASS_DEVICE void advance(const Params& p) {
      q.advance(p.gradient.q.row), dout.advance(p.gradient.out.row);
      statistics += p.tiles.query_tiles;
    }
  };

  /// A thread's two queries in one row.
  struct Queries {
    typename Gpu::Held q, dout;
    PerQuery shifts, deltas, factors;

    CUTLASS_DEVICE Queries(const Params& p, const QueryPointers& own)
        : q(p, own.q), dout(p, own.dout) {
      __builtin_assume(__isGlobal(own.statistics));
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        int index = QueryStatistics::index(8 * i);
        shifts[i] = own.statistics->shifts[index], deltas[i] = own.statistics->deltas[index];
        factors[i] = own.statistics->grad_factors[index];
      }
    }

    /// By now the deltas are times -factor.
    CUTLASS_DEVICE void add(const Logits& logits, const Logits& grads, const MaskWords& mask,
                            Logits& sums) const {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i) {
        float weight = weight_of<Gpu::kIsExact>(logits[i], shifts[i / 2 % 2]);
        float difference = grads[i] * factors[i / 2 % 2] + deltas[i / 2 % 2];
        if (mask[i / 4] >> i % 2 * 31 & 1) sums[i] += weight * difference;
      }
    }
  };

  CUTLASS_DEVICE int half(int step) const { return (kSteps % 2 ? first_step_ + step : step) % 2; }

  /// The steps past the last tile repeat it, and their sums are dropped.
  CUTLASS_DEVICE int key_tile(int step) const {
    return min((first_step_ + step) / 2, p_.tiles.key_tiles - 1);
  }

  CUTLASS_DEVICE char* bias_at(int step, const Place& place) const {
    return p_.tiles.bias_at(p_.head_of_batch(item_), key_tile(step), place.tile);
  }

  const Params& p_;
  Item item_;
  int split_, first_step_, rows_;
};

}  // namespace cudakern::attention_grad
