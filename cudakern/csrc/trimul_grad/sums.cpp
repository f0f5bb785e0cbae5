// See sums.hpp.
#include "trimul_grad/sums.hpp"

namespace cudakern::trimul_grad {

int64_t sums_size(const Gradient& g) {
  if (g.scope == Scope::project) return 2 * g.c + 4 * g.h * (g.c + 1);
  return 2 * g.h + g.c * (g.h + 1) + g.gate_width() * (g.c + 1);
}

Step finish_sums(const Gradient& g, const PartialGrads& norm,
                 const std::vector<PartialGrads>& layers) {
  bool is_project = g.scope == Scope::project;
  Totals totals({kSums}, g.precision == Precision::f64 ? DType::f64 : DType::f32, norm,
                is_project ? g.c : g.h);
  if (is_project) {
    totals.add({layers[0], layers[1]}, g.h, g.c), totals.add({layers[2], layers[3]}, g.h, g.c);
  } else {
    totals.add({layers[0]}, g.c, g.h), totals.add({layers[1]}, g.gate_width(), g.c);
  }
  return totals.step();
}

}  // namespace cudakern::trimul_grad
