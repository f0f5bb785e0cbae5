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

template <class Element_, int kWidth_, int kTiles_, int kRowGroups_, int kRows_, int kPasses_>
struct Sm90 {
  using Element = Element_;
  static constexpr int kWidth = kWidth_, kRows = kRows_, kLineBytes = kWidth * sizeof(Element);
  static constexpr bool kIsPortable = false, kIsExact = false, kStagesBias = true;
  static constexpr int kStepBytes = kStepKeys * kLineBytes, kStageSteps = 2, kAlignment = 1024;
  static constexpr int kPatchSteps = 256 / kLineBytes;
  static constexpr int kTiles = kTiles_, kRowGroups = kRowGroups_, kProducers = 1;
  static_assert(sizeof(Element) == 2, "wgmma transposes only 16-bit lines");
  /// Whether the key pass sums the bias's gradient too.
  static constexpr bool kSumsBias = kPasses_ == 2;
  static constexpr int kWeightExponent = kSumsBias ? kSummedWeightExponent : 0;
  static_assert(!kSumsBias || std::is_same_v<Element, bf16>, "dS would underflow in fp16");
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
    cutlass::arch::fence_view_async_shared();  // TMA will overwrite what ldmatrix read
    return held;
  }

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
    static constexpr int kSpareRegisters = kWarpgroups == 2 || Pass::kSumsBias ? 56 : 32;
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
        if constexpr (Pass::kSumsBias) shared_.init_barriers();
        cutlass::arch::fence_barrier_init();
      }
      Lines::fill_with_ones(shared_.ones);
      __syncthreads();
      wait_for_previous_kernel();
      admit_next_kernel();
      int warp = cutlass::canonical_warp_idx_sync();
      if (warp >= 4 * kWarpgroups) {
        cutlass::arch::warpgroup_reg_dealloc<kSpareRegisters>();
        if (warp == 4 * kWarpgroups) {
          if (cute::elect_one_sync()) for_each_pass(p, [&](const Pass& pass) { produce(p, pass); });
        } else if constexpr (Pass::kSumsBias) {
          static_assert(kStages % 4 == 0, "see BiasSums");
          unsigned stage = 0;
          for_each_pass(p, [&](const Pass& pass) { pass.add_up_bias(shared_, stage); });
        }
      } else {
        cutlass::arch::warpgroup_reg_alloc<(512 - kSpareRegisters) / kWarpgroups / 8 * 8>();
        for_each_pass(p, [&](const Pass& pass) { pass.run(*this, warp / 4); });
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

    template <class Body>
    static CUTLASS_DEVICE void for_each_pass(const Params& p, Body body) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = blockIdx.x; index < p.order.items; index += gridDim.x) {
        Pass pass(p, index);
        CUTLASS_PRAGMA_NO_UNROLL
        do {
          body(pass);
        } while (pass.next());
      }
    }

    CUTLASS_DEVICE void produce(const Params& p, const Pass& pass) {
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

    CUTLASS_DEVICE void advance() {
      if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
    }

    SharedStorage& shared_;
    int stage_ = 0, phase_ = 0;
  };
};

}  // namespace cudakern::attention_grad
