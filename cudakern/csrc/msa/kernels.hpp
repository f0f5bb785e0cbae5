// The small kernels between the msa family's products. "Real" is their accumulator type.
#pragma once

#include "core/driver.hpp"
#include "pairwise/tensors.hpp"

namespace cudakern::msa {

using namespace pairwise;

/// Multiplies a and b by the mask, copies the mask, and fills b's padding with zeros. A thread
/// takes one sequence of one residue.
struct MaskParams {
  Matrix mask;      // (sequence, residue)
  Address a;        // (residue, channel, sequence)
  Address b;        // (channel, padded residue, sequence)
  Address present;  // (residue, sequence)
  int depth, n, padded_n, a_width, b_width;
  int64_t pitch;  // between rows of sequences

  void bind(const Call& call) { bind_all(call, mask, a, b, present); }
};

/// out = sums / count + bias, or (sums + bias) / count. A warp takes one pair.
struct MeanParams {
  Address sums, counts, bias;  // of Real: (pair, channel), (pair), (channel)
  Matrix out;                  // (row, column)
  int64_t out_channel;         // in bytes
  int pairs, width;
  cutlass::FastDivmod n;
  bool divides_last;
  double least, eps;  // count = max(counts + eps, least)

  void bind(const Call& call) { bind_all(call, sums, counts, bias, out); }
};

/// weights = softmax(logits, where mask). A warp takes one row.
struct SoftmaxParams {
  Address logits;   // of Real: (head, row, column)
  Matrix mask;      // (row, column)
  Address weights;  // (head, row, padded column)
  int64_t rows;     // of all heads
  int n, padded_n;
  double inf;  // is subtracted from a masked logit. With 0, that becomes -1e9

  void bind(const Call& call) { bind_all(call, logits, mask, weights); }
};

/// Copies between (cell, head, unit) and (head, cell, unit). A cell is one residue of one sequence,
/// and a unit is what one access moves.
struct ExchangeParams {
  Address by_cell, by_head;
  bool to_heads;
  int units, cells;
  cutlass::FastDivmod cell_units, head_units;

  void bind(const Call& call) { bind_all(call, by_cell, by_head); }
};

/// The units that each of that kernel's threads has in flight.
constexpr int kExchangeUnits = 4;

// By the type that they write.
const Entry& mask_entry(DType dtype);
const Entry& mean_entry(DType dtype);
const Entry& softmax_entry(DType dtype);
const Entry& exchange_entry(int unit_bytes);

}  // namespace cudakern::msa
