// The passes' copies and products on Hopper, in 16 bits. attention_grad/sm80.cuh has the same
// members.
//
// The kernel is persistent. One thread of the last warpgroup fills a ring of stages by TMA.
#pragma once

#include "attention/wgmma_lines.cuh"
#include "attention_grad/held.cuh"
#include "core/overlap.cuh"
#include "cute/arch/cluster_sm90.hpp"
#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/barrier.h"
#include "cutlass/arch/reg_reconfig.h"

namespace cudakern::attention_grad {

template <class Element_, int kWidth_, int kTiles_, int kRowGroups_, int kRows_>
struct Sm90 {
  using Element = Element_;
  static constexpr int kWidth = kWidth_, kRows = kRows_, kLineBytes = kWidth * sizeof(Element);
  static constexpr bool kIsPortable = false, kIsExact = false, kStagesBias = true;
  static constexpr int kStepBytes = kStepKeys * kLineBytes, kStageSteps = 2, kAlignment = 1024;
  static constexpr int kPatchSteps = 256 / kLineBytes;
  static constexpr int kTiles = kTiles_, kRowGroups = kRowGroups_, kProducers = 1;
  static_assert(sizeof(Element) == 2, "wgmma transposes only 16-bit lines");
  using Lines = WgmmaLines<Element, kWidth>;

  using Held = attention_grad::Held<Element, kWidth>;
  using Weights = cute::array<uint32_t, 8>;
  template <bool kHasTotals>
  using Sums = cute::array<float, kWidth / 2 + 4 * kHasTotals>;

  static CUTLASS_DEVICE Held prepared(const Held& held) { return held; }

  /// From a tile of lines in a stage.
  static CUTLASS_DEVICE Held held_in(const char* lines) {
    Held held;
    Lines::load_held(cute::cast_smem_ptr_to_uint(lines), held.data());
    return held;
  }

  /// Before TMA may overwrite what ldmatrix read.
  static CUTLASS_DEVICE void finish_reads() { cutlass::arch::fence_view_async_shared(); }

  static CUTLASS_DEVICE Weights weights_of(const Logits& exact) {
    Weights weights;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 8; ++i) weights[i] = round_pair<Element>(exact[2 * i], exact[2 * i + 1]);
    return weights;
  }

  /// Keeps the registers' computation before this point, where it fills the exponentials' gaps.
  template <class... Registers>
  static CUTLASS_DEVICE void keep(Registers&... registers) {
    (pin(registers), ...);
  }

  /// The products come between begin() and commit(). Their registers are given here and to wait().
  template <class... Registers>
  static CUTLASS_DEVICE void begin(Registers&... registers) {
    (pin(registers), ...), cute::warpgroup_arrive();
  }

  static CUTLASS_DEVICE void commit() { cute::warpgroup_commit_batch(); }

  template <class... Registers>
  static CUTLASS_DEVICE void wait(Registers&... registers) {
    cute::warpgroup_wait<0>(), (pin(registers), ...);
  }

  /// For one step, or for two. The lines start a constant `offset` after `first`.
  template <size_t kCount>
  static CUTLASS_DEVICE void multiply_lines(const Held& held, uint32_t first, int offset,
                                            cute::array<float, kCount>& logits) {
    Lines::multiply(held.data(), first, offset, logits);
  }

  template <size_t kCount>
  static CUTLASS_DEVICE void add_weighted(const Weights& weights, uint32_t first, int offset,
                                          uint32_t ones, cute::array<float, kCount>& sums) {
    Lines::add_weighted(weights.data(), first, offset, ones, sums);
  }

  static CUTLASS_DEVICE int channel_of(int pair) { return 8 * pair + threadIdx.x % 4 * 2; }

  template <size_t kCount>
  static CUTLASS_DEVICE float2 pair_of(const cute::array<float, kCount>& sums, int second,
                                       int pair) {
    return {sums[4 * pair + 2 * second], sums[4 * pair + 2 * second + 1]};
  }

  static CUTLASS_DEVICE float total_of(const Sums<true>& sums, int second) {
    return sums[kWidth / 2 + 2 * second];
  }

  template <class Pass, int kBytes>
  class Ring {
    using Stage = typename Pass::Stage;
    static constexpr int kWarpgroups = Pass::kWarpgroups,
                         kConsumerThreads = kWarpgroups * kWarpgroupThreads;
    static constexpr int kStages =
        cute::min(int((kBytes - sizeof(typename Pass::Resident)) / sizeof(Stage)), 8);
    static_assert(kStages >= 2, "a consumer holds two stages while it passes from one to the next");

   public:
    struct SharedStorage : Pass::Resident {
      Stage stages[kStages];
      uint4 ones[kLineBytes];  // 16 lines
      cutlass::arch::ClusterTransactionBarrier full[kStages];
      cutlass::arch::ClusterBarrier empty[kStages];
    };

    CUTLASS_DEVICE explicit Ring(SharedStorage& shared) : shared_(shared) {}

    CUTLASS_DEVICE void run(const Params& p) {
      if (threadIdx.x == 0) {
        for (auto& each : shared_.full) each.init(1);
        for (auto& each : shared_.empty) each.init(kConsumerThreads);
        cutlass::arch::fence_barrier_init();
      }
      Lines::fill_with_ones(shared_.ones);
      __syncthreads();
      wait_for_previous_kernel();
      admit_next_kernel();
      int warp = cutlass::canonical_warp_idx_sync();
      if (warp >= 4 * kWarpgroups) {
        cutlass::arch::warpgroup_reg_dealloc<kWarpgroups == 2 ? 56 : 32>();
        if (warp == 4 * kWarpgroups && cute::elect_one_sync()) produce(p);
      } else {
        cutlass::arch::warpgroup_reg_alloc<kWarpgroups == 2 ? 224 : 160>();
        CUTLASS_PRAGMA_NO_UNROLL
        for (int i = blockIdx.x; i < p.order.items; i += gridDim.x) Pass(p, i).run(*this, warp / 4);
      }
    }

    /// Waits for the next stage, and gives its index.
    CUTLASS_DEVICE int acquire(const Pass&) {
      int stage = stage_;
      shared_.full[stage].wait(phase_);
      advance();
      return stage;
    }

    CUTLASS_DEVICE void release(int stage) const { shared_.empty[stage].arrive(); }

    CUTLASS_DEVICE uint32_t address(int stage) const {
      return cute::cast_smem_ptr_to_uint(shared_.stages) + stage * sizeof(Stage);
    }

    CUTLASS_DEVICE const Stage& stage(int index) const { return shared_.stages[index]; }

    CUTLASS_DEVICE typename Pass::Resident& resident() const { return shared_; }

    CUTLASS_DEVICE uint32_t ones() const { return cute::cast_smem_ptr_to_uint(shared_.ones); }

   private:
    struct Loader {
      const Params& p;
      uint64_t* full;

      /// TMA gives zeros outside the tensor.
      CUTLASS_DEVICE void lines(Input input, const Item& item, int row, int position, char* to) {
        cute::SM90_TMA_LOAD_5D::copy(&p.maps[input], full, sm90::kEvictNormal, to, 0, position,
                                     item.head, row, item.batch);
      }

      CUTLASS_DEVICE void bytes(const void* from, void* to, int bytes) {
        cute::SM90_BULK_COPY_G2S::copy(from, full, to, bytes);
      }
    };

    /// A barrier is told of its bytes before their copies start.
    struct Counter {
      int count = 0;

      CUTLASS_DEVICE void lines(Input, const Item&, int, int, char*) {
        count += kStageSteps * kStepBytes;
      }

      CUTLASS_DEVICE void bytes(const void*, void*, int bytes) { count += bytes; }
    };

    CUTLASS_DEVICE void produce(const Params& p) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = blockIdx.x; index < p.order.items; index += gridDim.x) {
        Pass pass(p, index);
        CUTLASS_PRAGMA_NO_UNROLL
        for (int i = 0; i < pass.stages(); ++i, advance()) {
          shared_.empty[stage_].wait(phase_ ^ 1);
          Counter counter;
          pass.load(i, shared_.stages[stage_], counter);
          shared_.full[stage_].arrive_and_expect_tx(counter.count);
          Loader loader{p, reinterpret_cast<uint64_t*>(&shared_.full[stage_])};
          pass.load(i, shared_.stages[stage_], loader);
        }
      }
    }

    CUTLASS_DEVICE void advance() {
      if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
    }

    SharedStorage& shared_;
    int stage_ = 0, phase_ = 0;
  };
};

}  // namespace cudakern::attention_grad
