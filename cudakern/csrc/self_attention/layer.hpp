// The self_attention family: a triangle attention layer, from three other families.
//
//   projection   x -> the bias, q, k, v
//   attention    q, k, v, the bias, the mask -> o, in the place of q
//   transition   x, o -> out
//
// Its tensors are x; the mask; the norm's weight and bias; the weights of q, k, v and the bias; a
// weight and a bias for the gate and for the output; a dropout mask of x's shape, which multiplies
// the update, or none; optionally a pair tensor that receives o,
// for the backward pass; and out. The options are those of
// pairwise/reader.hpp, and these flags:
//   ending           exchanges the rows and the columns of x, the mask and out
//   transpose_bias, residual
//   frugal           run with low memory, and let out be x itself
//
// In place of its weight, the bias itself may be given, as [B, heads, N, N]. x is then any rows,
// [B, R, N, C].
//
// Only the bias couples the rows. So once it is known, the rest can go by bands of rows, each of
// which reads and writes only its own part of x. The run-time argument:
//   bands   their number; 0 is one, or for a frugal call enough to keep the workspace small
#pragma once

#include "core/kernel.hpp"

namespace cudakern::self_attention {

Traits traits(const Problem& problem);

const Kernel& composed_kernel();

}  // namespace cudakern::self_attention
