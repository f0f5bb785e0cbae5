// Attention on the instructions that every GPU from sm_80 on has, in 16 bits, TF32 and exact fp32.
//
// A block takes one item: two rows, each with four warps. A warp holds its queries and their sums
// in registers. All threads copy the next step with cp.async while they compute this one.
//
//   a stage:  | for each row: k, v | for each query tile: the bias | for each row: the mask |
//
// Exact fp32 takes each operand as two TF32 terms. The small products have accumulators of their
// own, and a step's sums are added to the totals on the CUDA cores, since tensor cores truncate.
#pragma once

#include "attention/fused.cuh"
#include "attention/softmax.cuh"
#include "core/overlap.cuh"
#include "sm80/copy.cuh"
#include "sm80/tiling.cuh"

namespace cudakern::attention {

/// One MMA's A operand, or the B operands of two.
template <class Element, int kTerms>
struct Operand {
  /// The second term is scaled by this, so that it does not underflow.
  static constexpr float kLowScale = 0x1p12f;
  static constexpr uint32_t kHalfPlace = 0x1000, kKeptBits = 0xffffe000;

  sm80::Block terms[kTerms];

  /// terms[0] has the values.
  CUTLASS_DEVICE void split() {
    if constexpr (kTerms == 2) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 4; ++i) {
        float whole = __uint_as_float(terms[0][i]);
        terms[0][i] = (terms[0][i] + kHalfPlace) & kKeptBits;
        terms[1][i] = __float_as_uint((whole - __uint_as_float(terms[0][i])) * kLowScale);
      }
    }
  }

  /// Two terms miss the last bit of some values. Adds the product with that bit to `small`.
  CUTLASS_DEVICE void multiply_last_bits(const Operand& b, float* small) const {
    sm80::Block last;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      last[i] = __float_as_uint(__uint_as_float(b.terms[1][i]) -
                                __uint_as_float(b.terms[1][i] & kKeptBits));
    }
    sm80::multiply_add<Element>(terms[0], last, small);
  }

  /// Adds to 8 of `sums`, and of the `small` ones.
  CUTLASS_DEVICE void multiply(const Operand& b, float* sums, float* small) const {
    sm80::multiply_add<Element>(terms[0], b.terms[0], sums);
    if constexpr (kTerms == 2) {
      sm80::multiply_add<Element>(terms[0], b.terms[1], small);
      sm80::multiply_add<Element>(terms[1], b.terms[0], small);
    }
  }
};

template <class Element, int kTerms, int kWidth, int kQueryTiles>
class MmaBlock {
  using Operand = attention::Operand<Element, kTerms>;
  static constexpr bool kIsWide = std::is_same_v<Element, f32>, kIsTf32 = kIsWide && kTerms == 1;
  static constexpr int kBytes = sm80::kVectorBytes, kVectors = kWidth * sizeof(Element) / kBytes;
  static constexpr int kPitch = (kVectors + 1) * kBytes;  // the padding avoids bank conflicts
  static constexpr int kStages = 2, kRowThreads = 128, kBiasBytes = kBiasTileBytes / 2;
  /// A warp takes 16 queries of each query tile. Its sums come in groups of 32 channels.
  static constexpr int kGroups = kWidth / 32, kDepthSteps = kVectors / 2;
  static_assert(kWidth % 32 == 0, "a group has 32 channels");

 public:
  static constexpr int kRows = 2, kThreads = kRows * kRowThreads;

  struct Stage {
    alignas(16) char k_and_v[kRows][2][kStepKeys * kPitch];
    char bias[kQueryTiles][kBiasBytes];
    MaskWords mask[kRows][4];
  };
  using SharedStorage = Stage[kStages];

  static FusedAttention::Shape shape(const Entry* entry) {
    return {true, dtype_of<Element>(), kTerms, kWidth, kRows, kQueryTiles, kThreads, entry};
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
      if constexpr (kIsTf32) round_own_copies(stage);
      __syncthreads();  // this stage is full, and the other one has been read
      if (step + 1 < p_.steps) load(step + 1);
      Logits logits[kQueryTiles];
      multiply_keys(stage, logits);
      CUTLASS_PRAGMA_UNROLL
      for (int tile = 0; tile < kQueryTiles; ++tile) softmax(stage, tile, logits[tile]);
      multiply_values(stage, logits);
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

  static CUTLASS_DEVICE uint32_t rounded(uint32_t bits) {
    if constexpr (kIsTf32)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
  }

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

  CUTLASS_DEVICE void load(int step) const {
    Stage& stage = shared_[step % kStages];
    for_each_own_vector(stage, [&](int key, int vector, bool is_v, char* to) {
      key += step * kStepKeys;
      bool is_inside = key < a_.keys && vector * kBytes < a_.width * sizeof(Element);
      const HeadTensor& of = is_v ? a_.v : a_.k;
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
    for_each_own_vector(stage, [](int, int, bool, char* vector) {
      uint4& bits = *reinterpret_cast<uint4*>(vector);
      bits = {rounded(bits.x), rounded(bits.y), rounded(bits.z), rounded(bits.w)};
    });
  }

  CUTLASS_DEVICE bool is_hidden() const {
    return a_.is_masked() && p_.tiles.summary_at(item_.batch, item_.row + row_)->steps == 0;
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
      q_[tile][step].terms[0][i % 4] = 4 * word < bytes ? rounded(words[word]) : 0;
      if (i % 4 == 3) q_[tile][step].split();
    }
  }

  static CUTLASS_DEVICE void add_small(Logits& sums, const Logits& small) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < (kTerms == 2 ? 16 : 0); ++i) sums[i] += small[i] * (1 / Operand::kLowScale);
  }

  CUTLASS_DEVICE void multiply_keys(const Stage& stage, Logits (&logits)[kQueryTiles]) const {
    uint32_t first = address(stage.k_and_v[row_][0]) + (lane() / 16 * 8 + lane() % 8) * kPitch +
                     lane() / 8 % 2 * kBytes;
    Logits small[kQueryTiles] = {};
    CUTLASS_PRAGMA_UNROLL
    for (Logits& each : logits) each = {};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kDepthSteps; ++i) {
      Operand keys;
      sm80::load_block<false>(first + i % 2 * 16 * kPitch + i / 2 * sm80::kStepBytes,
                              keys.terms[0]);
      keys.split();
      CUTLASS_PRAGMA_UNROLL
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        q_[tile][i / 2].multiply(keys, &logits[tile][i % 2 * 8], &small[tile][i % 2 * 8]);
      }
    }
    CUTLASS_PRAGMA_UNROLL
    for (int tile = 0; tile < kQueryTiles; ++tile) add_small(logits[tile], small[tile]);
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

  /// The weights of one MMA's keys. In 32 bits, a lane's two keys take the two places of K that are
  /// its own, and load_values() has the same order.
  static CUTLASS_DEVICE Operand weights_of(const Logits& all, int step) {
    Operand weights;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kIsWide) {  // rounding may lose a NaN, which the total keeps
        weights.terms[0][i] =
            __float_as_uint(all[4 * step + i % 2 * 2 + i / 2]) + kIsTf32 * Operand::kHalfPlace;
      } else {
        weights.terms[0][i] = round_pair<Element>(all[8 * step + 2 * i], all[8 * step + 2 * i + 1]);
      }
    }
    weights.split();
    return weights;
  }

  /// One MMA's keys of a group of channels. ldmatrix cannot transpose 32 bits, so there a lane
  /// reads four neighbouring channels, one for each MMA: see channel_of().
  static CUTLASS_DEVICE void load_values(uint32_t first, int step, Operand (&values)[2]) {
    if constexpr (kIsWide) {
      CUTLASS_PRAGMA_UNROLL
      for (int key = 0; key < 2; ++key) {
        cute::array<uint32_t, 4> words;
        load_vector(words, 0,
                    first + (8 * step + lane() % 4 * 2 + key) * kPitch + lane() / 4 * kBytes);
        for (int i : {0, 1, 2, 3}) values[i / 2].terms[0][i % 2 * 2 + key] = words[i];
      }
    } else {
      uint32_t own = first + (16 * step + lane() % 16) * kPitch + lane() / 16 * kBytes;
      for (int i : {0, 1}) sm80::load_block<true>(own + i * sm80::kStepBytes, values[i].terms[0]);
    }
    for (Operand& each : values) each.split();
  }

  CUTLASS_DEVICE void multiply_values(const Stage& stage, const Logits (&weights)[kQueryTiles]) {
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      uint32_t first = address(stage.k_and_v[row_][1]) + group * 32 * sizeof(Element);
      Logits fresh[kQueryTiles] = {}, small[kQueryTiles] = {};
      CUTLASS_PRAGMA_UNROLL
      for (int step = 0; step < kStepKeys * sizeof(Element) / sm80::kStepBytes; ++step) {
        Operand values[2];
        load_values(first, step, values);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 2 * kQueryTiles; ++i) {
          Logits& sums = kTerms == 2 ? fresh[i / 2] : sums_[i / 2][group];
          Operand own = weights_of(weights[i / 2], step);
          own.multiply(values[i % 2], &sums[i % 2 * 8], &small[i / 2][i % 2 * 8]);
          // So a query with one key gives its value exactly.
          if constexpr (kTerms == 2)
            own.multiply_last_bits(values[i % 2], &small[i / 2][i % 2 * 8]);
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (int tile = 0; tile < (kTerms == 2 ? kQueryTiles : 0); ++tile) {
        add_small(fresh[tile], small[tile]);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 16; ++i) sums_[tile][group][i] += fresh[tile][i];
      }
    }
  }

  /// Within a group, the first of a thread's `pair`th two neighbouring channels.
  static CUTLASS_DEVICE int channel_of(int pair) {
    return kIsWide ? lane() % 4 * 8 + 2 * pair : 8 * pair + lane() % 4 * 2;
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
        int pair = j % 4, channel = j / 4 * 32 + channel_of(pair);
        const float* own =
            &sums_[tile][j / 4][2 * second + (kIsWide ? pair % 2 * 8 + pair / 2 : 4 * pair)];
        if (channel < a_.width) {
          using Pair = AlignedVector<Element, 2>;
          (is_zeroed ? Pair{} : Pair::round({own[0] * factor, own[kIsWide ? 4 : 1] * factor}))
              .store(out + channel);
        }
      }
    }
  }

  const Params& p_;
  const Attention& a_;
  SharedStorage& shared_;
  Item item_;
  int row_ = __shfl_sync(~0u, threadIdx.x / kRowThreads, 0);  // so that it is a uniform register
  Operand q_[kQueryTiles][kDepthSteps];
  Logits sums_[kQueryTiles][kGroups] = {};
  PerQuery totals_[kQueryTiles] = {};
  Shifts<kTerms == 2> shifts_[kQueryTiles];
};

}  // namespace cudakern::attention
