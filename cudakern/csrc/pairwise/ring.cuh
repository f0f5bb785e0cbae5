// Streams the weights from L2 through a ring of stages in shared memory, a piece to a stage.
//
// All of a block's warpgroups take the same pieces in the same order, once for each tile. If one
// tile's pieces all fit, they are loaded once and stay. There is no producer warp, since the widest
// rows need every register. On Hopper, the last warp to release a stage refills it, so a warpgroup
// may run ahead by as many stages as there are. Elsewhere the block moves in step.
#pragma once

#include "cute/arch/cluster_sm90.hpp"
#include "pairwise/resident.cuh"

namespace cudakern::pairwise {

/// `Order::load(p, piece, loader)` names one of a tile's pieces. Its Params have their number,
/// `tile_pieces`, and the panel `first`, with x's table.
template <class Math, int kWidth, int kStages, int kWarps, class Order>
class WeightRing {
  using Gpu = typename Math::Gpu;
  using Params = typename Order::Params;
  static constexpr bool kIsExact = Math::kTerms > 1;
  static constexpr int kSlabs = kIsExact ? 1 : kWidth / kSlabChannels;  // of a piece
  static constexpr int kTermsBytes = Math::kTerms * kSlabBytes, kPieceBytes = kSlabs * kTermsBytes;
  static constexpr int kEntries = kIsExact ? 0 : kWidth;  // of x's table
  static constexpr int kScaleBytes = Math::kIsScaled ? kSlabChannels * kEntryBytes : 0;

 public:
  static constexpr int kPanelBytes =
      kStages * (kPieceBytes + kConstantBytes + kScaleBytes) + kEntries * kEntryBytes;

  struct SharedStorage {
    alignas(16) char panel[kPanelBytes];  // matrices, scales, constants, x's table
    typename Gpu::Barrier full[kStages];
    struct {
      typename Gpu::Barrier empty;
      uint32_t count;
    } releases[kStages];
  };

  /// A stage is a step of these.
  const ResidentWeights<Math> weights;

  /// The whole block calls this, once the weights are packed. It will take `tiles` tiles' pieces.
  CUTLASS_DEVICE WeightRing(const Params& p, SharedStorage& shared, int tiles)
      : weights(stages_of(p, shared)),
        p_(p),
        shared_(shared),
        is_resident_(p.tile_pieces.divisor <= kStages),
        total_(p.tile_pieces.divisor * (is_resident_ ? 1 : tiles)) {
    if (threadIdx.x < kStages) {
      Gpu::initialise(shared.full[threadIdx.x], 1),
          Gpu::initialise(shared.releases[threadIdx.x].empty, 32 * kWarps);
      Gpu::fence_barrier_init();
      shared.releases[threadIdx.x].count = 0;
    }
    auto* table = reinterpret_cast<float2*>(weights.table());
    for (int i = threadIdx.x; i < kEntries; i += 32 * kWarps) {
      table[i] = reinterpret_cast<const float2*>(p.first.table.data)[i];
    }
    __syncthreads();
    if (Gpu::kIsPortable || threadIdx.x == 0) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < kStages; ++i) load(i, i);
    }
    if (is_resident_) Gpu::template wait_for_copies<0>();
  }

  /// Waits for the next piece, and gives its stage.
  CUTLASS_DEVICE int acquire() const {
    if constexpr (Gpu::kIsPortable) {
      if (!is_resident_) Gpu::template wait_for_copies<kStages - 1>();
    } else {
      shared_.full[stage_].wait(phase_);
    }
    return stage_;
  }

  /// The scales that came with the acquired piece.
  CUTLASS_DEVICE const char* scales() const { return scales_of(stage_); }

  /// For a warpgroup that has no tiles left.
  CUTLASS_DEVICE void skip(int tiles) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = tiles * p_.tile_pieces.divisor; i > 0; --i) acquire(), release();
  }

  /// The warp's MMAs on the piece must have finished.
  CUTLASS_DEVICE void release() {
    if (is_resident_) {
      stage_ = stage_ + 1 < total_ ? stage_ + 1 : 0;
      return;
    }
    if constexpr (Gpu::kIsPortable) {
      Gpu::sync_block();
      load(next_, stage_);
    } else {
      // A warp learns only at its next release that it was the last, so it never waits for a count.
      // The barrier is complete by then. It only orders the other warps' reads before the copy.
      if (__any_sync(~0u, earlier_releases_ == kWarps - 1)) {
        int previous = (stage_ ? stage_ : kStages) - 1;
        shared_.releases[previous].empty.wait(phase_ ^ (stage_ == 0));
        if (cute::elect_one_sync()) load(next_ - 1, previous);
      }
      asm volatile(
          "{ .reg .pred p; mbarrier.arrive.shared::cta.b64 _, [%1]; elect.sync _|p, ~0;"
          "@p atom.shared.inc.u32 %0, [%1 + 8], %2; }"
          : "+r"(earlier_releases_ = 0)
          : "r"(cute::cast_smem_ptr_to_uint(&shared_.releases[stage_])), "n"(kWarps - 1)
          : "memory");
    }
    ++next_;
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

 private:
  static CUTLASS_DEVICE ResidentWeights<Math> stages_of(const Params& p, SharedStorage& shared) {
    char *low = shared.panel, *high = low + kPanelBytes;
    return {p.first, {0, kStages}, low, high};
  }

  CUTLASS_DEVICE char* scales_of(int stage) const {
    return shared_.panel + kStages * kPieceBytes + stage * kScaleBytes;
  }

  /// Starts a piece's copies. With `scales`, it also gets that panel's scales for the `chunk`.
  struct Loader {
    static constexpr int kStepPieces = kWidth / kSlabChannels / kSlabs;

    const WeightRing& ring;
    int stage, chunk = 0;
    const Panel* scales = nullptr;

    /// A piece of a panel whose K is kWidth.
    CUTLASS_DEVICE void step(const Panel& panel, int piece) const {
      begin(kConstantBytes);
      copy(panel.matrices.data + piece * kPieceBytes, matrices(), kPieceBytes);
      copy(panel.constants.data + piece / kStepPieces * kConstantBytes,
           ring.weights.constants(stage), kConstantBytes);
    }

    /// The chunk's slab of each step of a panel, or in exact fp32 that of step `only`.
    CUTLASS_DEVICE void slabs(const Panel& panel, int only = 0) const {
      begin(0);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < kSlabs; ++i) {
        copy(panel.matrices.data + (kIsExact ? only : i) * panel.step_bytes + chunk * kTermsBytes,
             matrices() + i * kTermsBytes, kTermsBytes);
      }
    }

   private:
    CUTLASS_DEVICE void begin(int bytes) const {
      Gpu::expect(ring.shared_.full[stage], kPieceBytes + bytes + (scales ? kScaleBytes : 0));
      if (kScaleBytes && scales)
        copy(scales->table.data + chunk * kScaleBytes, ring.scales_of(stage), kScaleBytes);
    }

    CUTLASS_DEVICE char* matrices() const { return ring.shared_.panel + stage * kPieceBytes; }

    CUTLASS_DEVICE void copy(const char* from, char* to, int bytes) const {
      Gpu::copy(from, to, bytes, ring.shared_.full[stage]);
    }
  };

  CUTLASS_DEVICE void load(int piece, int stage) const {
    if (piece < total_) Order::load(p_, p_.tile_pieces.rem(piece), Loader{*this, stage});
    Gpu::commit_copies();
  }

  const Params& p_;
  SharedStorage& shared_;
  bool is_resident_;
  int total_, next_ = kStages, stage_ = 0, phase_ = 0;
  int earlier_releases_ = 0;  // of the stage that it released last; in one lane
};

}  // namespace cudakern::pairwise
