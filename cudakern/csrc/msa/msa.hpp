// The msa family: the two ops between an MSA, m [..., S, N, C], and the pair tensor. Each hands its
// products to the projection, matmul and transition families, and has small kernels between them.
//
// The option "averages" selects pair-weighted averaging; without it, the op is the outer product
// mean. Their files list their tensors. The other options are those of pairwise/reader.hpp.
//
// The host loops over the batch. The run-time argument:
//   bands   the number of bands of an item; 0 is the fewest that keep the workspace small
#pragma once

#include "core/kernel.hpp"

namespace cudakern::msa {

Traits traits(const Problem& problem);

const Kernel& composed_kernel();

}  // namespace cudakern::msa
