// Gives a problem to the op that it asks for: see msa.hpp.
#include "msa/msa.hpp"

#include "core/composite.hpp"
#include "msa/item.hpp"

namespace cudakern::msa {
namespace {

const Op& op_of(const Problem& problem) {
  return option(problem, "averages") ? kAveraging : kOuterProduct;
}

class ComposedMsa : public Composite {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    op_of(problem).item(problem).check_size();
    return {{{"bands", 0}}};
  }

  /// It is the only variant.
  double estimate(const Problem&, const Device&, const Arguments&) const override { return 0; }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override {
    const Op& op = op_of(problem);
    Item item = op.item(problem);
    item.check_size();
    // The ops divide their rows themselves, so the sequence of steps runs once.
    Bands steps({1, 0, 0, 1, 1, kWarpPairs}, item, item.dtype(), device, delegate, 1, 1, 1);
    op.add_steps(item, bands_asked(arguments), steps);
    Launches launches = steps.finish();
    return {{launches.workspace_bytes, item.repeated(launches.enqueue)}};
  }
};

}  // namespace

Traits traits(const Problem& problem) {
  Item item = op_of(problem).item(problem);
  return {{"op", op_of(problem).name},
          {"dtype", dtype_name(problem.tensors[0]->dtype)},
          {"precision", precision_name(item.precision)},
          {"sequences", item.depth},
          {"n", item.n},
          {"c", item.c}};
}

const Kernel& composed_kernel() {
  static const ComposedMsa kernel;
  return kernel;
}

}  // namespace cudakern::msa
