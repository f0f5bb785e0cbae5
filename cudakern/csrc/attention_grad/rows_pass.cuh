// The loop of the query pass and of the key pass, which mirror each other.
//
// A warpgroup holds two operands for each of a few rows, and two others stream past. A turn takes
// one step of one row. It multiplies each held operand by its streamed one, which gives the logits
// and dP, and from those `Row` makes two sets of weights. The next turn adds up the streamed lines
// with those weights. While one warpgroup computes weights, another has the tensor cores.
//
//   a stage:  | each row's lines of both operands | each tile's bias | each row's Extra |
#pragma once

#include "attention_grad/held.cuh"

namespace cudakern::attention_grad {

template <class Gpu, class Row>
class RowsPass {
  /// The warpgroups divide a block's tiles, and then its rows. Each has kRows of those.
  static constexpr int kTiles = Gpu::kTiles, kBlockRows = Gpu::kRows * Gpu::kRowGroups;
  static constexpr int kRows = Gpu::kRows, kStageSteps = Gpu::kStageSteps;
  /// The bias, from global memory. Exact fp32 has no registers for it until its products are done.
  static constexpr bool kLoadsEarly = !Gpu::kStagesBias && !Gpu::kIsExact;

 public:
  static constexpr int kWarpgroups = kTiles * Gpu::kRowGroups;

  struct Stage {
    alignas(Gpu::kAlignment) char lines[kBlockRows][2][kStageSteps * Gpu::kStepBytes];
    alignas(16) char bias[Gpu::kStagesBias ? kTiles * kBiasTileBytes : 16];
    typename Row::Extra extras[kBlockRows];
  };

  struct Resident {};

  CUTLASS_DEVICE RowsPass(const Params& p, int index)
      : p_(p), index_(index), item_(p.order.item(index, kBlockRows, kTiles)) {}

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

    typename Gpu::Weights weights[2] = {};
    int stage = ring.acquire(*this), previous = -1;
    int tile = warpgroup % kTiles, first_row = warpgroup / kTiles * kRows;
    // The step that the last row's weights are for.
    uint32_t waiting = lines(ring.address(stage), first_row, 0);
    auto add_weighted = [&](int row, uint32_t step) {
      Gpu::add_weighted(weights[0], lines(step, row, 0), ring.ones(), rows[row].sums[0]);
      Gpu::add_weighted(weights[1], lines(step, row, Row::kSecondSum), ring.ones(),
                        rows[row].sums[1]);
    };
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < steps(); ++step) {
      if (step > 0 && step % kStageSteps == 0) previous = stage, stage = ring.acquire(*this);
      uint32_t first = ring.address(stage),
               own = lines(first, first_row, 0) + step % kStageSteps * Gpu::kStepBytes;
      Logits bias;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRows; ++i) {
        int before = (i + kRows - 1) % kRows;
        Logits logits, grads;
        Gpu::begin(rows[before].sums[0], rows[before].sums[1], weights[0], weights[1]);
        add_weighted(before, i > 0 ? own : waiting);
        if (kLoadsEarly && i == 0) bias = bias_in_memory(step, tile);
        Gpu::multiply_lines(rows[i].held[0], lines(own, i, 0), logits);
        Gpu::multiply_lines(rows[i].held[1], lines(own, i, 1), grads);
        Gpu::commit();
        if (Gpu::kIsExact && i == 0) bias = bias_in_memory(step, tile);
        if (Gpu::kStagesBias && i == 0) {
          bias = load_bias(first + offsetof(Stage, bias) + tile * kBiasTileBytes +
                           step % 2 * (kBiasTileBytes / 2) + warpgroup_thread() * 16);
        }
        uint32_t extra =
            first + offsetof(Stage, extras) + (first_row + i) * sizeof(typename Row::Extra);
        auto loaded = Row::load_extra(extra, step % 2);
        Gpu::wait(logits, grads, rows[before].sums[0], rows[before].sums[1], weights[0],
                  weights[1]);
        if (i == 0 && step > 0 && step % kStageSteps == 0) ring.release(previous);

        add_bias(logits, p_.factor, bias);
        rows[i].weigh(logits, grads, loaded, extra, step);
        weights[0] = Gpu::weights_of(grads), weights[1] = Gpu::weights_of(logits);
      }
      waiting = own;
    }
    Row& last = rows[kRows - 1];
    Gpu::begin(last.sums[0], last.sums[1], weights[0], weights[1]);
    add_weighted(kRows - 1, waiting);
    Gpu::commit(), Gpu::wait(last.sums[0], last.sums[1]);
    ring.release(stage);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i].finish(p_, place(recomputed_item(), i, warpgroup));
  }

 private:
  CUTLASS_DEVICE int steps() const {
    return (p_.positions(Row::kStreamed) + kStepKeys - 1) / kStepKeys;
  }

  /// It takes fewer registers than keeping what follows from it would.
  CUTLASS_DEVICE Item recomputed_item() const {
    int index = index_;
    if (Gpu::kIsPortable) asm volatile("" : "+r"(index));
    return p_.order.item(index, kBlockRows, kTiles);
  }

  static CUTLASS_DEVICE Place place(const Item& item, int row, int warpgroup) {
    return {item, item.row + warpgroup / kTiles * kRows + row,
            item.query_tile + warpgroup % kTiles};
  }

  static CUTLASS_DEVICE uint32_t lines(uint32_t step, int row, int operand) {
    return step + (2 * row + operand) * kStageSteps * Gpu::kStepBytes;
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
    if (Gpu::kIsPortable || index_ + gridDim.x >= p_.order.items) return;
    Item next = p_.order.item(index_ + gridDim.x, kBlockRows, kTiles);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kRows; ++i)
      place(next, i, warpgroup).prefetch(p_, Row::kHeld, Row::kOtherHeld);
    __syncwarp();
  }

  const Params& p_;
  int index_;
  Item item_;
};

}  // namespace cudakern::attention_grad
