#include "matmul/simt.hpp"

namespace cudakern::matmul {

const Entry* SimtKernel::entry_for(const Analysis& analysis) const {
  for (const Instance& instance : instances_) {
    if (instance.dtype == analysis.dtype && instance.out_dtype == analysis.out_dtype) {
      return instance.entry;
    }
  }
  throw Refusal("does not take " + dtype_name(analysis.dtype) + " to " +
                dtype_name(analysis.out_dtype));
}

std::vector<Arguments> SimtKernel::candidates(const Problem& problem, const Device&) const {
  entry_for(analyse(problem));
  return {Arguments{}};
}

Launches SimtKernel::plan(const Problem& problem, const Device&, const Arguments& arguments) const {
  if (!arguments.empty()) throw Refusal("takes no arguments");
  Analysis analysis = analyse(problem);
  const Entry* entry = entry_for(analysis);
  Gemm gemm = analysis.gemm;
  int64_t tiles =
      ceil_div(gemm.m, tile_m_) * ceil_div(gemm.n, tile_n_) * gemm.batch[0] * gemm.batch[1];
  LaunchShape shape{blocks_for(tiles, 1), threads_};
  return repeat_over_outer_modes(analysis, 0, [=](const Pointers& pointers, const Call& call) {
    SimtParams params{gemm, pointers};
    entry->launch(shape, &params, call);
  });
}

}  // namespace cudakern::matmul
