// Attention on the instructions that every GPU from sm_80 on has, in 16 bits, TF32 and exact fp32.
//
// A block takes one item: one or two rows, each with four warps. A warp holds its queries and their
// sums in registers. All threads copy the next step with cp.async while they compute this one.
//
//   a stage:  | for each row: k, v | for each query tile: the bias | for each row: the mask |
#pragma once

#include "attention/fused.cuh"
#include "attention/mma_products.cuh"
#include "core/overlap.cuh"
#include "sm80/copy.cuh"

namespace cudakern::attention {

template <class Element, int kTerms, int kWidth, int kQueryTiles, int kRows>
class MmaBlock {
  using Products = MmaProducts<Element, kTerms, kWidth>;
  static constexpr bool kIsWide = Products::kIsWide;
  static constexpr int kBytes = Products::kBytes, kVectors = Products::kVectors,
                       kPitch = Products::kPitch;
  static constexpr int kGroups = Products::kGroups, kDepthSteps = Products::kDepthSteps;
  static constexpr int kStages = 2, kRowThreads = 128, kBiasBytes = kBiasTileBytes / 2;

 public:
  static constexpr int kThreads = kRows * kRowThreads;

  struct Stage {
    alignas(16) char k_and_v[kRows][2][kStepKeys * kPitch];
    char bias[kQueryTiles][kBiasBytes];
    MaskWords mask[kRows][4];
  };
  using SharedStorage = Stage[kStages];

  static FusedAttention::Shape shape(const Entry* entry) {
    return {{true, dtype_of<Element>(), kTerms, kWidth, kRows, kQueryTiles}, kThreads, entry};
  }

  CUTLASS_DEVICE MmaBlock(const Params& p, SharedStorage& shared)
      : p_(p),
        a_(p.attention),
        shared_(shared),
        item_(p.order.item(blockIdx.x, kRows, kQueryTiles)) {}

  CUTLASS_DEVICE void run() {
    wait_for_previous_kernel();
    admit_next_kernel();
    load(0);
    load_queries();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int step = 0; step < p_.steps; ++step) {
      Stage& stage = shared_[step % kStages];
      cute::cp_async_wait<0>();
      if constexpr (Products::kIsTf32) round_own_copies(stage);
      __syncthreads();  // this stage is full, and the other one has been read
      if (step + 1 < p_.steps) load(step + 1);
      Logits logits[kQueryTiles];
      Products::multiply_lines(q_, address(stage.k_and_v[row_][0]), logits);
      CUTLASS_PRAGMA_UNROLL
      for (int tile = 0; tile < kQueryTiles; ++tile) softmax(stage, tile, logits[tile]);
      Products::add_weighted(logits, address(stage.k_and_v[row_][1]), sums_);
    }
    // What the store needs is computed again, or it would be spilled.
    int index = blockIdx.x;
    asm volatile("" : "+r"(index));
    item_ = p_.order.item(index, kRows, kQueryTiles);
    if (item_.row + row_ < a_.rows) store();
  }

 private:
  static CUTLASS_DEVICE int thread() { return threadIdx.x % kRowThreads; }
  static CUTLASS_DEVICE int lane() { return threadIdx.x % 32; }
  static CUTLASS_DEVICE uint32_t address(const void* at) { return cute::cast_smem_ptr_to_uint(at); }

  CUTLASS_DEVICE int query(int tile, int second) const {
    return (item_.query_tile + tile) * kTileQueries + thread() / 32 * 16 + lane() / 4 + 8 * second;
  }

  CUTLASS_DEVICE char* at(const HeadTensor& of, int position) const {
    return of.data +
           of.offset(item_.batch, min(item_.row + row_, a_.rows - 1), item_.head, position);
  }

  /// Calls `body(key, vector, is_v, shared)` for the vectors of k and v that this thread copies.
  template <class Body>
  CUTLASS_DEVICE void for_each_own_vector(Stage& stage, Body body) const {
    unsigned own = thread();
    asm volatile("" : "+r"(own));  // otherwise its addresses would be kept, and spilled
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kStepKeys * kVectors / kRowThreads; ++i) {
      int key = own / kVectors + i / 2 * (kRowThreads / kVectors), vector = own % kVectors;
      body(key, vector, i % 2, stage.k_and_v[row_][i % 2] + key * kPitch + vector * kBytes);
    }
  }

  CUTLASS_DEVICE bool rounds() const { return !kIsWide && p_.rounds; }

  /// cp.async cannot round, so fp32 goes through the registers. The next step's goes into L1.
  CUTLASS_DEVICE void round_vector(const HeadTensor& of, int key, int vector, char* to) const {
    if constexpr (!kIsWide) {
      const char* from = at(of, key) + 2 * vector * kBytes;
      alignas(16) float values[8] = {};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (key < a_.keys && 8 * vector + 4 * i < a_.width)
          reinterpret_cast<float4*>(values)[i] = __ldca(reinterpret_cast<const float4*>(from) + i);
      }
      if (key + kStepKeys < a_.keys && 8 * vector < a_.width) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(from + kStepKeys * of.position));
      }
      AlignedVector<Element, 8>::round(values).store(reinterpret_cast<Element*>(to));
    }
  }

  CUTLASS_DEVICE void load(int step) const {
    Stage& stage = shared_[step % kStages];
    for_each_own_vector(stage, [&](int key, int vector, bool is_v, char* to) {
      key += step * kStepKeys;
      const HeadTensor& of = is_v ? a_.v : a_.k;
      if (rounds()) return round_vector(of, key, vector, to);
      bool is_inside = key < a_.keys && vector * kBytes < a_.width * sizeof(Element);
      sm80::copy_async(address(to),
                       {at(of, 0) + key * of.position + vector * kBytes, is_inside ? kBytes : 0});
    });
    const char* bias =
        p_.tiles.bias_at(item_.batch * a_.heads + item_.head, step / 2, item_.query_tile);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kQueryTiles * kBiasBytes; i += kThreads * kBytes) {
      int tile = i / kBiasBytes, byte = i % kBiasBytes + threadIdx.x * kBytes;
      sm80::copy_async(address(stage.bias[tile] + byte),
                       {bias + tile * kBiasTileBytes + step % 2 * kBiasBytes + byte, kBytes});
    }
    if (a_.is_masked() && thread() < 4) {
      const char* mask = p_.tiles.mask_at(item_.batch, step / 2, item_.row + row_);
      sm80::copy_async(address(&stage.mask[row_][thread()]),
                       {mask + (2 * thread() + step % 2) * kBytes, kBytes});
    }
    cute::cp_async_fence();
  }

  /// The tensor cores would truncate. Rounding here is done once for the four warps that read it.
  CUTLASS_DEVICE void round_own_copies(Stage& stage) const {
    for_each_own_vector(stage,
                        [](int, int, bool, char* vector) { Products::round_vector(vector); });
  }

  CUTLASS_DEVICE bool is_hidden() const {
    return a_.is_masked() && p_.tiles.summary_at(item_.batch, item_.row + row_)->steps == 0;
  }

  CUTLASS_DEVICE uint32_t query_word(const uint32_t* words, int word) const {
    if (!rounds()) return Products::rounded(words[word]);
    float2 pair = reinterpret_cast<const float2*>(words)[word];
    return round_pair<Element>(pair.x, pair.y);
  }

  /// A hidden row must not depend on its q, which the keys past the last one would read.
  CUTLASS_DEVICE void load_queries() {
    int bytes = is_hidden() ? 0 : a_.width * sizeof(Element);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kQueryTiles * kDepthSteps * 4; ++i) {
      int tile = i / 4 / kDepthSteps, step = i / 4 % kDepthSteps,
          word = 8 * step + i / 2 % 2 * 4 + lane() % 4;
      auto* words =
          reinterpret_cast<const uint32_t*>(at(a_.q, min(query(tile, i % 2), a_.queries - 1)));
      q_[tile][step].terms[0][i % 4] = 4 * word < bytes ? query_word(words, word) : 0;
      if (i % 4 == 3) q_[tile][step].split();
    }
  }

  CUTLASS_DEVICE void softmax(const Stage& stage, int tile, Logits& logits) {
    add_bias(logits, p_.factor, load_bias(address(stage.bias[tile]) + thread() * kBytes));
    if (a_.is_masked()) apply_mask<kTerms == 2>(logits, stage.mask[row_][lane() % 4]);
    shifts_[tile].cover(logits, [&](PerQuery factors) {
      CUTLASS_PRAGMA_UNROLL
      for (Logits& group : sums_[tile]) scale_by_query(group, factors);
      for (int i : {0, 1}) totals_[tile][i] *= factors[i];
    });
    shifts_[tile].subtract_from(logits);
    exponentiate(logits);
    PerQuery step{logits[0] + logits[1], logits[2] + logits[3]};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 4; i < 16; ++i) step[i / 2 % 2] += logits[i];
    for (int i : {0, 1}) totals_[tile][i] += step[i];
  }

  CUTLASS_DEVICE void store() const {
    bool is_zeroed = a_.lengths.data && is_hidden();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kQueryTiles; ++i) {
      int tile = i / 2, second = i % 2;
      float factor = 1 / sum_over_lanes<4>(totals_[tile][second]);
      if (query(tile, second) >= a_.queries) continue;
      auto* out = reinterpret_cast<Element*>(at(a_.out, query(tile, second)));
      CUTLASS_PRAGMA_UNROLL
      for (int j = 0; j < 4 * kGroups; ++j) {
        int pair = j % 4, channel = j / 4 * 32 + Products::channel_of(pair);
        float2 own = Products::pair_of(sums_[tile][j / 4], second, pair);
        if (channel < a_.width) {
          using Pair = AlignedVector<Element, 2>;
          (is_zeroed ? Pair{} : Pair::round({own.x * factor, own.y * factor})).store(out + channel);
        }
      }
    }
  }

  const Params& p_;
  const Attention& a_;
  SharedStorage& shared_;
  Item item_;
  int row_ = __shfl_sync(~0u, threadIdx.x / kRowThreads, 0);  // so that it is a uniform register
  typename Products::Held q_[kQueryTiles];
  typename Products::Sums sums_[kQueryTiles] = {};
  PerQuery totals_[kQueryTiles] = {};
  Shifts<kTerms == 2> shifts_[kQueryTiles];
};

}  // namespace cudakern::attention
