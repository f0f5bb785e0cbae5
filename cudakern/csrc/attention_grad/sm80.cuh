// The passes' copies and products on the instructions that every GPU from sm_80 on has, in 16 bits,
// TF32 and exact fp32. See attention_grad/sm90.cuh for what each member does.
//
// A block takes one item. All threads copy the next step with cp.async while they compute this one,
// and each reads its own share of the bias from global memory.
#pragma once

#include "attention/mma_products.cuh"
#include "attention_grad/held.cuh"
#include "core/overlap.cuh"
#include "sm80/copy.cuh"

namespace cudakern::attention_grad {

template <class Element_, int kTerms, int kWidth_, int kRows_>
struct Sm80 {
  using Element = Element_;
  using Products = MmaProducts<Element, kTerms, kWidth_>;
  static constexpr int kWidth = kWidth_, kRows = kRows_, kLineBytes = kWidth * sizeof(Element);
  static constexpr bool kIsPortable = true, kIsExact = kTerms == 2, kStagesBias = false;
  static constexpr int kStepBytes = kStepKeys * Products::kPitch, kStageSteps = 1, kAlignment = 16;
  static constexpr int kPatchSteps = cute::max(256 / kLineBytes / kTerms, 1);
  static constexpr int kTiles = kPatchTiles, kRowGroups = 1, kProducers = 0, kWeightExponent = 0;
  static constexpr bool kSumsBias = false;
  static constexpr int kThreads = kTiles * kWarpgroupThreads;

  /// The widest exact operands do not fit beside their sums, so each product reads them from L1.
  using Held = std::conditional_t<kIsExact && (kWidth > 32), OwnLines<Element>,
                                  attention_grad::Held<Element, kWidth>>;
  using Weights = Logits;
  template <bool kHasTotals>
  using Sums = cute::array<float, kWidth / 2 + 4 * kHasTotals>;

  static CUTLASS_DEVICE Held prepared(Held held) {
    if constexpr (Products::kIsTf32) {
      CUTLASS_PRAGMA_UNROLL
      for (uint32_t& word : held) word = Products::rounded(word);
    }
    return held;
  }

  /// The products round to TF32 by adding to the bits, which the highest NaNs would not survive.
  static CUTLASS_DEVICE Weights weights_of(Logits exact) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16 * Products::kIsTf32; ++i) {
      exact[i] = __int_as_float(min(__float_as_int(exact[i]), 0x7fc00000));
    }
    return exact;
  }

  template <class... Registers>
  static CUTLASS_DEVICE void begin(Registers&...) {}
  static CUTLASS_DEVICE void commit() {}
  template <class... Registers>
  static CUTLASS_DEVICE void wait(Registers&...) {}

  template <size_t kCount>
  static CUTLASS_DEVICE void multiply_lines(const cute::array<uint32_t, kCount>& held,
                                            uint32_t first, int offset, Logits& logits) {
    typename Products::Operand operands[1][kCount / 4];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      uint32_t& word = operands[0][i / 4].terms[0][i % 4] = held[i];
      if (kIsExact) asm volatile("" : "+r"(word));  // there are no registers to keep both terms
      if (i % 4 == 3) operands[0][i / 4].split();
    }
    Products::multiply_lines(operands, first + offset, reinterpret_cast<Logits(&)[1]>(logits));
    end_product();
  }

  static CUTLASS_DEVICE void multiply_lines(const OwnLines<Element>& held, uint32_t first,
                                            int offset, Logits& logits) {
    logits = {};
    CUTLASS_PRAGMA_NO_UNROLL
    for (int bytes = 0; bytes < kLineBytes; bytes += kLineBytes / 2) {
      Logits part;
      multiply_lines(held.template load<kLineBytes / 2>(bytes), first + bytes, offset, part);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 16; ++i) logits[i] += part[i];
    }
  }

  template <size_t kCount>
  static CUTLASS_DEVICE void add_weighted(const Weights& weights, uint32_t first, int offset,
                                          uint32_t, cute::array<float, kCount>& sums) {
    auto& own = reinterpret_cast<const Logits(&)[1]>(weights);
    auto& groups = reinterpret_cast<typename Products::Sums(&)[1]>(sums);
    if constexpr (kIsExact && Products::kGroups == 2) {
      // There are registers for one group's products at a time.
      CUTLASS_PRAGMA_NO_UNROLL
      for (int bytes = 0; bytes < kLineBytes; bytes += kLineBytes / 2) {
        Products::add_weighted(own, first + offset + bytes, 0, groups);
        Logits done = groups[0][0];  // cute::swap calls a host function, and does nothing here
        groups[0][0] = groups[0][1], groups[0][1] = done;
      }
    } else {
      Products::add_weighted(own, first + offset, groups);
    }
    if constexpr (kCount > kWidth / 2) Products::add_up(weights, &sums[kWidth / 2]);
    end_product();
  }

  /// In exact fp32, there are no registers for the next product's loads to start early.
  static CUTLASS_DEVICE void end_product() {
    if (kIsExact) __syncwarp();
  }

  static CUTLASS_DEVICE int channel_of(int pair) {
    return pair / 4 * 32 + Products::channel_of(pair % 4);
  }

  template <size_t kCount>
  static CUTLASS_DEVICE float2 pair_of(const cute::array<float, kCount>& sums, int second,
                                       int pair) {
    return Products::pair_of(reinterpret_cast<const Logits*>(&sums)[pair / 4], second, pair % 4);
  }

  static CUTLASS_DEVICE float total_of(const Sums<true>& sums, int second) {
    return sums[kWidth / 2 + 2 * second];
  }

  /// While one stage is computed and the next one loads, the previous one's weights are still due.
  template <class Pass, int kRingBytes>
  class Ring {
    using Stage = typename Pass::Stage;
    static constexpr int kStages = 3, kBytes = sm80::kVectorBytes;

   public:
    struct SharedStorage : Pass::Resident {
      Stage stages[kStages];
    };

    CUTLASS_DEVICE explicit Ring(SharedStorage& shared) : shared_(shared) {}

    CUTLASS_DEVICE void run(const Params& p) {
      wait_for_previous_kernel();
      admit_next_kernel();
      p_ = &p;
      Pass pass(p, blockIdx.x);
      load(pass);
      pass.run(*this, cutlass::canonical_warp_idx_sync() / 4);
    }

    CUTLASS_DEVICE int acquire(const Pass& pass) {
      int stage = (loaded_ - 1) % kStages;
      cute::cp_async_wait<0>();
      if constexpr (Products::kIsTf32) round_own_copies(shared_.stages[stage]);
      __syncthreads();
      load(pass);
      return stage;
    }

    CUTLASS_DEVICE void release(int) const {}

    CUTLASS_DEVICE uint32_t address(int stage) const {
      return cute::cast_smem_ptr_to_uint(shared_.stages) + stage * sizeof(Stage);
    }

    CUTLASS_DEVICE const Stage& stage(int index) const { return shared_.stages[index]; }

    CUTLASS_DEVICE typename Pass::Resident& resident() const { return shared_; }

    CUTLASS_DEVICE uint32_t ones() const { return 0; }

   private:
    /// Calls `body(line, vector, offset)` for the vectors of a step that this thread copies.
    template <class Body>
    static CUTLASS_DEVICE void for_each_own_vector(Body body) {
      constexpr int kVectors = Products::kVectors, kCount = kStepKeys * kVectors;
      unsigned own = threadIdx.x;
      asm volatile("" : "+r"(own));  // otherwise its addresses would be kept, and spilled
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCount; i += kThreads) {
        int line = (i + own) / kVectors, vector = own % kVectors;
        if (kCount >= kThreads || own < kCount)
          body(line, vector, line * Products::kPitch + vector * kBytes);
      }
    }

    struct Loader {
      const Params& p;

      CUTLASS_DEVICE void lines(Input input, const Item& item, int row, int first, char* to) const {
        Place place{item, row};
        for_each_own_vector([&](int line, int vector, int offset) {
          bool is_inside = place.has(p, input, first + line) &&
                           vector * kBytes < p.gradient.width * sizeof(Element);
          sm80::copy_async(
              cute::cast_smem_ptr_to_uint(to + offset),
              {place.line(p.input(input), first + line) + vector * kBytes, is_inside ? kBytes : 0});
        });
      }

      CUTLASS_DEVICE void bytes(const void* from, void* to, int bytes) const {
        if (int own = threadIdx.x * kBytes; own < bytes) {
          sm80::copy_async(cute::cast_smem_ptr_to_uint(to) + own,
                           {static_cast<const char*>(from) + own, kBytes});
        }
      }
    };

    CUTLASS_DEVICE void load(const Pass& pass) {
      Loader loader{*p_};
      if (loaded_ < pass.stages()) pass.load(loaded_, shared_.stages[loaded_ % kStages], loader);
      cute::cp_async_fence();
      ++loaded_;
    }

    static CUTLASS_DEVICE void round_own_copies(Stage& stage) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < sizeof(stage.lines); i += kStepBytes) {
        for_each_own_vector([&](int, int, int offset) {
          Products::round_vector(reinterpret_cast<char*>(stage.lines) + i + offset);
        });
      }
    }

    SharedStorage& shared_;
    const Params* p_;
    unsigned loaded_ = 0;
  };
};

}  // namespace cudakern::attention_grad
