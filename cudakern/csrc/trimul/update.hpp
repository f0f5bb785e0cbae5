// The trimul family's view of a problem.
//
// Its tensors are x, the mask, a weight and a bias for each of norm_in, p_in, g_in, norm_out,
// p_out, g_out, p_b and g_b, and then out. Without p_b and g_b, p_in and g_in hold a's rows and
// then b's. Its options are those of pairwise/reader.hpp, and these flags:
//   incoming, hidden_gate, residual
//   frugal   run with low memory, and let out be x itself
//
// The option `stage` asks for the project stage (1) or the output stage (2) alone, on any rows of a
// pair tensor: x is then [B, R, N, C]. In the place of out, the project stage has b and a, and the
// output stage has t, a dropout mask? of x's shape, which multiplies the update, and out. a, b and
// t are dense planes, [B, H, R, N], with R and N rounded up to multiples of 16. Tuning keys call
// the output stage "emit".
#pragma once

#include "pairwise/reader.hpp"

namespace cudakern::trimul {

using namespace pairwise;

constexpr int kX = 0, kMask = 1, kOut = 18, kTensors = 19;
constexpr int kStagePlanes = 18, kStageA = 19, kStageDropout = 19, kStageOut = 20;

/// The stages that a call runs.
enum class Scope { all, project, output };

/// The two projections of a gated branch, sigmoid(gate) * value. a and b are each a masked branch.
struct Branch {
  Layer value, gate;
};

struct Update : Numerics {
  Scope scope;
  int64_t items, rows, n, c, h;
  PairTensor x, mask, dropout, out;
  PairModes modes;
  Layer norm_in, norm_out, p_out, g_out;
  Branch a, b;
  bool incoming, hidden_gate, residual, low_memory;
  int64_t spare_bytes;  // of out, if it is dense and apart from x; else 0

  double pairs() const { return double(items) * rows * n; }
  int64_t gate_width() const { return hidden_gate ? h : c; }
  /// Whether neighbours in a column of x lie closer together than those in a row.
  bool is_column_major() const { return x.row < x.column; }

  /// The same update on the transposed x and out: the direction is reversed, and a and b swap.
  Update transposed() const;
};

/// Throws std::invalid_argument if the tensors do not make an update.
Update analyse(const Problem& problem);

/// The same for a stage's x, mask and parameters, where `out_slot` has a tensor of x's shape.
Update analyse_stage(const Problem& problem, int out_slot);

/// Another tensor of x's shape, in a stage. It may be absent.
PairTensor stage_pair_tensor(const Problem& problem, int slot);

/// Throws std::invalid_argument unless `slot` has a stage's planes.
void check_planes(const Problem& problem, const Update& update, int slot);

/// The type of a composed stage's intermediates: fp32 stands in for fp16, whose range t outgrows.
DType working_dtype(const Update& update);

Traits traits(const Problem& problem);

}  // namespace cudakern::trimul
