// The matmul family's traits: everything that the choice of a variant may depend on.
#include "matmul/gemm.hpp"

namespace cudakern::matmul {

Traits traits(const Problem& problem) {
  Analysis analysis = analyse(problem);
  const Gemm& gemm = analysis.gemm;
  auto order = [&](Role role) -> std::string {
    const char* names[] = {"k-major", "mn-major", "strided"};
    return names[int(analysis.order(role))];
  };
  auto writable = [&](const Gemm& view) {
    return has_aligned_rows(view, analysis.alignment(kOut), analysis.dtype(kOut));
  };
  std::string out = writable(gemm) ? "rows" : writable(gemm.swapped()) ? "columns" : "strided";
  Traits found{{"dtype", dtype_name(analysis.dtype(kA))},
               {"out_dtype", dtype_name(analysis.dtype(kOut))},
               {"a", order(kA)},
               {"b", order(kB)},
               {"out", out},
               {"bias", int64_t{analysis.has(kBias) || analysis.has(kUpBias)}},
               {"batch", gemm.batch[0] * gemm.batch[1]},
               {"m", gemm.m},
               {"n", gemm.n},
               {"k", gemm.k}};

  // The key of an unfused product has none of the other traits.
  const Activation& activation = analysis.fusion.activation;
  if (activation.kind) found["activation"] = activation.is_curved() ? "curve" : "clamp";
  if (analysis.has(kUp)) found["up"] = order(kUp);
  if (analysis.groups.mode) found["groups"] = analysis.groups.mode == Groups::of_rows ? "m" : "k";
  for (auto [name, holds] : {std::pair{"residual", analysis.has(kResidual)},
                             {"kept", analysis.has(kAux)},
                             {"tf32", analysis.allows_tf32},
                             {"fast", analysis.is_fast},
                             {"chained", analysis.is_chained},
                             {"last_use", analysis.is_last_use}}) {
    if (holds) found[name] = int64_t{1};
  }
  return found;
}

}  // namespace cudakern::matmul
