#include "matmul/simt.hpp"

namespace cudakern::matmul {

const Entry* SimtKernel::entry_for(const Analysis& analysis) const {
  DType a = analysis.dtype(kA), out = analysis.dtype(kOut);
  for (const Instance& instance : instances_) {
    if (instance.a == a && instance.b == analysis.dtype(kB) && analysis.has_usual_out_dtype())
      return instance.entry;
  }
  throw Refusal("does not take " + dtype_name(a) + " to " + dtype_name(out));
}

std::vector<Arguments> SimtKernel::candidates(const Problem& problem, const Device&) const {
  entry_for(analyse(problem));
  return {Arguments{}};
}

Launches SimtKernel::plan(const Problem& problem, const Device& device,
                          const Arguments& arguments) const {
  if (!arguments.empty()) throw Refusal("takes no arguments");
  Analysis analysis = analyse(problem);
  const Entry* entry = entry_for(analysis);
  Gemm gemm = analysis.gemm;
  int64_t rows = ceil_div(gemm.m, tile_m_), items = gemm.batch[0] * gemm.batch[1];
  bool shares_rows = analysis.groups.mode == Groups::of_rows;  // then a group adds a tile at most
  int64_t tiles = (shares_rows ? rows + items : rows * items) * ceil_div(gemm.n, tile_n_);
  // Each block walks all the groups, so there must not be a block for each.
  if (analysis.groups.mode) tiles = std::min<int64_t>(tiles, 8 * device.sm_count);
  LaunchShape shape{blocks_for(tiles, 1), threads_};
  Strides up = analysis.up;
  return repeat_over_outer_modes(analysis, 0, [=](const Pointers& pointers, const Call& call) {
    SimtParams params{gemm, up, pointers};
    entry->launch(shape, &params, call);
  });
}

}  // namespace cudakern::matmul
