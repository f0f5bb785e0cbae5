// Generated from templates/batch_norm/cluster.cu.j2 by `python -m codegen`. Do not edit.
#include "batch_norm/cluster.cuh"

namespace cudakern::batch_norm {

const Kernel& batch_norm_cluster_sm90_kernel() { return cluster_kernel(); }

}  // namespace cudakern::batch_norm
