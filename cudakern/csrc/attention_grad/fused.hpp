// Planning for the tensor-core variants. Each computes the logits in three passes, since each of
// its results is a sum along another dimension, and so needs no atomic add.
//
//   pass      a block holds               and goes through   to give
//   queries   q and dout of a few rows    the keys           dq, and each query's statistics
//   keys      k and v of a few rows       the queries        dk and dv
//   bias      a patch of the bias         some of the rows   a part of dbias
//
// A variant with two passes sums those parts in its key pass (bias_sums.cuh), and takes only calls
// that need every gradient.
//
// Their run-time argument:
//   splits   the number of those parts; 0 is the one that fills the GPU best
#pragma once

#include "attention/format.hpp"
#include "attention_grad/gradient.hpp"

namespace cudakern::attention_grad {

enum Pass { kQueryPass, kKeyPass, kBiasPass, kPasses };
enum Input { kQ, kK, kV, kDout, kInputs };

/// In the bias pass, a block has this many warpgroups, each with a tile of queries.
constexpr int kPatchTiles = 2;

/// With two passes, the weights are times 2 to this power. So even in bf16, and in additions that
/// flush subnormal numbers, dS keeps its digits where dP is tiny.
constexpr int kSummedWeightExponent = 12;

/// What the other passes need of a tile of queries. A weight is 2^(logit - shift) times `factor`.
///
/// That factor is 1 but for rounding, unless the row is flagged: its logits are too large for the
/// shift to hold the logarithm of their total, or its masked keys have weight.
struct QueryStatistics {
  /// In the order in which the threads of the key pass read them.
  static CUTLASS_HOST_DEVICE int index(unsigned query) {
    return query / 32 * 32 + query % 8 / 2 * 8 + query % 32 / 8 * 2 + query % 2;
  }

  float shifts[kTileQueries], deltas[kTileQueries], factors[kTileQueries];
  float grad_factors[kTileQueries];  // for dS: the factor, or 0 if the masked keys have the weight
};

struct Params {
  CUtensorMap maps[kInputs];  // (channel, position, head, row, batch); on Hopper
  Gradient gradient;
  Tiles tiles, transposed;  // the second has only the bias, with keys and queries exchanged
  Address statistics;       // (batch, head, row, query tile)
  Address flags;            // (batch, head, row, warp of each query tile), a byte each
  Address parts;            // of dbias, each laid out as the packed bias
  ItemOrder order;          // the bias pass has a split for each row of it
  int key_patches, splits, split_rows;
  float factor;  // the scale, times the unit of the packed bias

  CUTLASS_HOST_DEVICE const HeadTensor& input(Input which) const {
    return which == kQ   ? gradient.q
           : which == kK ? gradient.k
           : which == kV ? gradient.v
                         : gradient.out;
  }

  CUTLASS_HOST_DEVICE int positions(Input which) const {
    return which == kK || which == kV ? gradient.keys : gradient.queries;
  }

  CUTLASS_HOST_DEVICE int head_of_batch(const Item& item) const {
    return item.batch * gradient.heads + item.head;
  }

  /// Counts the query tiles before a row's first.
  CUTLASS_HOST_DEVICE int64_t tiles_before(const Item& item, int row) const {
    return (int64_t{head_of_batch(item)} * tiles.rows + row) * tiles.query_tiles;
  }

  CUTLASS_HOST_DEVICE QueryStatistics* statistics_at(const Item& item, int row, int tile) const {
    return reinterpret_cast<QueryStatistics*>(statistics.data) + tiles_before(item, row) + tile;
  }

  CUTLASS_HOST_DEVICE uint32_t* flags_at(const Item& item, int row) const {
    return reinterpret_cast<uint32_t*>(flags.data) + tiles_before(item, row);
  }

  CUTLASS_HOST_DEVICE int64_t part_bytes() const {
    return int64_t{kBiasTileBytes} * gradient.batch * gradient.heads * tiles.key_tiles *
           tiles.query_tiles;
  }

  void bind(const Call& call) {
    bind_all(call, gradient, tiles, transposed, statistics, flags, parts);
  }
};

class FusedGradient : public Kernel {
 public:
  struct Shape : AttentionFormat {
    int patch_steps;  // of keys, in the bias pass
    struct Launch {
      const Entry* entry;
      unsigned threads;
    } passes[kPasses];

    bool has_bias_pass() const { return passes[kBiasPass].entry; }
  };

  explicit FusedGradient(const Shape& shape) : shape_(shape) {}

  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const override;
  double estimate(const Problem& problem, const Device& device,
                  const Arguments& arguments) const override;
  Launches plan(const Problem& problem, const Device& device,
                const Arguments& arguments) const override;

 private:
  Gradient accepted(const Problem& problem) const;
  Step launch(Pass pass, const Params& fixed, const Device& device) const;

  Shape shape_;
};

/// Adds up the parts of dbias, and unpacks them.
Step sum_parts(const Params& fixed, float factor);

}  // namespace cudakern::attention_grad
