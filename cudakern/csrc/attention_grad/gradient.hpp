// The attention_grad family: the gradients of the attention family's q, k, v and bias.
//
// Its options and first tensors are those of attention/attention.hpp, with the upstream gradient in
// the place of out. The results follow: dk?, dv?, dbias? and dq. Each has its tensor's shape and
// dtype, and dk and dv go together. With P the softmax and dP = dout v':
//
//   delta = sum(P * dP) over the keys       dS = P * (dP - delta), and zero where masked
//   dq = scale * dS k       dk = scale * dS' q       dv = P' dout       dbias = sum(dS) over the
//   rows
//
// The forward pass saves nothing. Every sum is in a fixed order.
#pragma once

#include "attention/attention.hpp"

namespace cudakern::attention_grad {

using namespace attention;

struct Gradient : Attention {
  HeadTensor dq, dk, dv, dbias;

  bool needs_keys() const { return dk.slot != Address::kAbsent; }
  bool needs_bias() const { return dbias.slot != Address::kAbsent; }
  void bind(const Call& call) { Attention::bind(call), bind_all(call, dq, dk, dv, dbias); }
};

/// Throws std::invalid_argument if the tensors do not make one.
Gradient analyse(const Problem& problem);

Traits traits(const Problem& problem);

/// attention_grad_plain: the catch-all, on CUDA cores, for any GPU, width, stride and float type.
const Kernel& plain_kernel();

}  // namespace cudakern::attention_grad
