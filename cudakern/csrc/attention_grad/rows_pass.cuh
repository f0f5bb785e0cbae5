// The loop of the query pass and of the key pass, which mirror each other.
//
// A warpgroup holds two operands for each of a few rows, and two others stream past. A turn takes
// one step of one row. It multiplies each held operand by its streamed one, which gives the logits
// and dP, and from those `Row` makes two sets of weights. The next turn adds up the streamed lines
// with those weights. While one warpgroup computes weights, another has the tensor cores.
//
//   a stage:  | each row's lines of both operands | each tile's bias | each row's Extra |
#pragma once

#include "attention_grad/bias_sums.cuh"

namespace cudakern::attention_grad {

/// If it `kSumsBias`, an item is a split of the rows, which next() goes through.
template <class Gpu, class Row, bool kSumsBias_ = false>
class RowsPass {
  using Extra = typename Row::Extra;
  /// The warpgroups divide a block's tiles, and then its rows. Each has kRows of those.
  static constexpr int kTiles = Gpu::kTiles, kBlockRows = Gpu::kRows * Gpu::kRowGroups;
  static constexpr int kRows = Gpu::kRows, kStageSteps = Gpu::kStageSteps;
  /// The bias, from global memory. Exact fp32 has no registers for it until its products are done.
  static constexpr bool kLoadsEarly = !Gpu::kStagesBias && !Gpu::kIsExact;

 public:
  static constexpr int kWarpgroups = kTiles * Gpu::kRowGroups;
  static constexpr bool kSumsBias = kSumsBias_;
  static_assert(!kSumsBias || kWarpgroups == kBlockRows, "each warpgroup has one row's dS");

  struct Stage {
    alignas(Gpu::kAlignment) char lines[kBlockRows][2][kStageSteps * Gpu::kStepBytes];
    alignas(16) char bias[Gpu::kStagesBias ? kTiles * kBiasTileBytes : 16];
    Extra extras[kBlockRows];
  };

  struct Nothing {};
  using Resident = std::conditional_t<kSumsBias, BiasSums<kBlockRows>, Nothing>;

  CUTLASS_DEVICE RowsPass(const Params& p, int index)
      : p_(p), index_(index), item_(item_at(index)), first_row_(item_.row) {}

  CUTLASS_DEVICE bool next() {
    if (!has_next()) return false;
    return item_.row += kBlockRows, true;
  }

  CUTLASS_DEVICE int stages() const { return (steps() + kStageSteps - 1) / kStageSteps; }

  template <class Loader>
  CUTLASS_DEVICE void load(int index, Stage& stage, Loader& loader) const {
    int position = index * kStageSteps * kStepKeys, tile = position / kTileKeys;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kBlockRows; ++i) {
      loader.lines(Row::kStreamed, item_, item_.row + i, position, stage.lines[i][0]);
      loader.lines(Row::kOtherStreamed, item_, item_.row + i, position, stage.lines[i][1]);
      if (auto* extra = Row::extra_at(p_, item_, item_.row + i, tile)) {
        loader.bytes(extra, &stage.extras[i], sizeof(stage.extras[i]));
      }
    }
    if (Gpu::kStagesBias) loader.bytes(bias_at(tile, 0), stage.bias, sizeof(stage.bias));
  }

  template <class Ring>
  CUTLASS_DEVICE void run(Ring& ring, int warpgroup) const {
    Row rows[kRows];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i].start(p_, place(item_, i, warpgroup));
    prefetch_next(warpgroup);

    int tile = warpgroup % kTiles, first_row = warpgroup / kTiles * kRows, count = steps();
    // Within a stage.
    uint32_t own_bias = kept(tile * kBiasTileBytes + warpgroup_thread() * 16);
    uint32_t own_extra = kept(first_row * sizeof(Extra) + Row::extra_offset());
    uint32_t own_grads = kSumsBias ? kept(BiasSums<kBlockRows>::own_offset(first_row)) : 0;
    typename Gpu::Weights weights[2] = {};
    auto add_weighted = [&](int row, uint32_t first, int step) {
      Gpu::begin(rows[row].sums[0], rows[row].sums[1], weights[0], weights[1]);
      Gpu::add_weighted(weights[0], first, lines(row, 0, step), ring.ones(), rows[row].sums[0]);
      Gpu::add_weighted(weights[1], first, lines(row, Row::kSecondSum, step), ring.ones(),
                        rows[row].sums[1]);
    };

    int stage = ring.acquire(*this), previous = -1;
    // The step that the last row's weights are for.
    uint32_t waiting = ring.address(stage) + lines(first_row, 0, 0);
    auto take_step = [&](int step, int in_stage) {
      uint32_t first = ring.address(stage), own = first + lines(first_row, 0, 0);
      int half = kStageSteps == 2 ? in_stage : step % 2;
      Logits bias;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        // These loads would otherwise queue behind the products' reads of shared memory.
        if (Gpu::kStagesBias && i == 0)
          bias = load_bias(first + own_bias + offsetof(Stage, bias) + half * (kBiasTileBytes / 2));
        uint32_t extra = first + own_extra + offsetof(Stage, extras) + i * sizeof(Extra);
        decltype(Row::load_extra(extra, half)) loaded;
        if (Gpu::kStagesBias) loaded = Row::load_extra(extra, half);

        int before = (i + kRows - 1) % kRows;
        bool is_first = i == 0 && in_stage == 0;
        add_weighted(before, is_first ? waiting : own, is_first ? 0 : in_stage - (i == 0));
        if (kLoadsEarly && i == 0) bias = bias_in_memory(step, tile);
        Logits logits, grads;
        Gpu::multiply_lines(rows[i].held[0], own, lines(i, 0, in_stage), logits);
        Gpu::multiply_lines(rows[i].held[1], own, lines(i, 1, in_stage), grads);
        Gpu::commit();
        if (Gpu::kIsExact && i == 0) bias = bias_in_memory(step, tile);
        if (!Gpu::kStagesBias) loaded = Row::load_extra(extra, half);
        Gpu::wait(logits, grads, rows[before].sums[0], rows[before].sums[1], weights[0],
                  weights[1]);
        if (is_first && previous >= 0) ring.release(previous);

        add_bias(logits, p_.factor, bias);
        rows[i].weigh(logits, grads, loaded, extra, step, weights);
        if constexpr (kSumsBias)
          ring.resident().put(stage, in_stage, own_grads, rows[i].without_masked(weights[0]));
      }
      waiting = own + lines(0, 0, in_stage);
    };
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0;; previous = stage, stage = ring.acquire(*this)) {
      take_step(step++, 0);
      if (kStageSteps == 2 && step < count) take_step(step++, 1);
      if constexpr (kSumsBias) ring.resident().finish(stage);
      if (step == count) break;
    }
    add_weighted(kRows - 1, waiting, 0);
    Gpu::commit(), Gpu::wait(rows[kRows - 1].sums[0], rows[kRows - 1].sums[1]);
    ring.release(stage);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i].finish(p_, place(recomputed_item(), i, warpgroup));
  }

  /// For the warps beside the producer's. `stage` counts the block's stages.
  CUTLASS_DEVICE void add_up_bias(Resident& sums, unsigned& stage) const {
    char* part = p_.parts.data + first_row_ / p_.split_rows * p_.part_bytes();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int tile = 0; tile < stages(); ++tile, ++stage) {
      sums.add_to(stage % 4, part + (bias_at(tile, 0) - Row::tiles(p_).bias.data),
                  item_.row == first_row_);
    }
  }

 private:
  CUTLASS_DEVICE Item item_at(int index) const {
    return p_.order.item(index, kSumsBias ? p_.split_rows : kBlockRows, kTiles);
  }

  CUTLASS_DEVICE bool has_next() const {
    return kSumsBias && item_.row + kBlockRows < min(first_row_ + p_.split_rows, p_.gradient.rows);
  }

  CUTLASS_DEVICE int steps() const {
    return (p_.positions(Row::kStreamed) + kStepKeys - 1) / kStepKeys;
  }

  /// It takes fewer registers than keeping what follows from it would.
  CUTLASS_DEVICE Item recomputed_item() const {
    int index = index_;
    if (Gpu::kIsPortable) asm volatile("" : "+r"(index));
    return kSumsBias ? item_ : item_at(index);
  }

  static CUTLASS_DEVICE Place place(const Item& item, int row, int warpgroup) {
    return {item, item.row + warpgroup / kTiles * kRows + row,
            item.query_tile + warpgroup % kTiles};
  }

  /// Within a stage.
  static CUTLASS_DEVICE constexpr int lines(int row, int operand, int step) {
    return ((2 * row + operand) * kStageSteps + step) * Gpu::kStepBytes;
  }

  /// The shuffle keeps it in a register, or each turn would compute it again.
  static CUTLASS_DEVICE uint32_t kept(uint32_t offset) {
    return Gpu::kIsPortable ? offset : __shfl_sync(~0u, offset, threadIdx.x);
  }

  CUTLASS_DEVICE char* bias_at(int streamed, int tile) const {
    return Row::tiles(p_).bias_at(p_.head_of_batch(item_), streamed, item_.query_tile + tile);
  }

  CUTLASS_DEVICE Logits bias_in_memory(int step, int tile) const {
    const float4* own = step_in_memory(bias_at(step / 2, tile), step % 2);
    Logits bias;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      float4 four = own[i * kWarpgroupThreads];
      bias[4 * i] = four.x, bias[4 * i + 1] = four.y, bias[4 * i + 2] = four.z,
               bias[4 * i + 3] = four.w;
    }
    return bias;
  }

  CUTLASS_DEVICE void prefetch_next(int warpgroup) const {
    if (Gpu::kIsPortable || (!has_next() && index_ + gridDim.x >= p_.order.items)) return;
    Item next = has_next() ? item_ : item_at(index_ + gridDim.x);
    if (has_next()) next.row += kBlockRows;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows; ++i)
      place(next, i, warpgroup).prefetch(p_, Row::kHeld, Row::kOtherHeld);
    __syncwarp();
  }

  const Params& p_;
  int index_;
  Item item_;
  int first_row_;
};

}  // namespace cudakern::attention_grad
