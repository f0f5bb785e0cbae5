// What all trimul variants share: three stages, the memory between them, and their order.
//
//   project   x -> a, b        each channel of a and b becomes a plane, with a padded pitch
//   contract  a, b -> t        a batched GEMM over the planes, by default the matmul family's
//   output    t, x -> out
//
// A band of t needs all of one operand, the `full` one, and only a band of the other, the `banded`
// one. Outgoing, a band of t's rows needs those rows of a and all of b. Incoming, a band of columns
// needs those columns of b and all of a.
//
// A low-memory call projects the full operand first and then goes band by band, so its last read of
// each pair comes before it writes that pair. Any other call is one band, and keeps the banded
// operand in `out`, which is not written until the contraction is over. If it stores gates that fit
// in the full operand's memory, and x is cheap to read again, it computes them only after the
// contraction. If t's type is wider than x's, a large call lets t overwrite the full operand: it
// contracts a few planes at a time, each time up to the first plane that it has yet to read.
//
// A stage that runs alone has its planes among the call's tensors. They have no scales, so where
// the operands are fp16 they are fp32.
//
// Every variant has this run-time argument:
//   transpose   1 reads x by columns, which turns one direction into the other. A variant
//               that scales its rows (peaks.hpp) ignores it, and takes the outgoing direction
#pragma once

#include <memory>

#include "core/arguments.hpp"
#include "core/composite.hpp"
#include "trimul/update.hpp"

namespace cudakern::trimul {

Window full_window(const Update& update);

/// Throws Refusal if the update's pairs would overflow the kernels' 32-bit indices.
void check_sizes(const Update& update);

/// How a variant stores the intermediates between its stages.
struct Storage {
  DType operand;
  int terms;  // an operand is the sum of this many sets of planes
  DType t;
  int64_t gate_bytes;     // for each pair; 0 if the output stage recomputes the gate
  bool is_small = false;  // the contraction should read a and b as evict-first
};

/// A set of planes: (item, channel, pair).
struct Planes {
  Address first;
  int64_t term_bytes = 0;  // from one term to the next
};

/// t = left * right^T for each plane, where `window` is t's.
struct Contraction {
  struct Operand {
    Planes planes;
    int64_t plane, pitch;
  };
  Operand left, right;
  bool k_major;  // else K runs across the planes' rows
  int64_t k;
  Window window;
  Address t;
};

/// A variant's launches for one update.
class Stages {
 public:
  virtual ~Stages() = default;
  virtual Storage storage() const = 0;
  /// Runs before the others.
  virtual Step prepare() const { return {}; }
  /// Computes whichever of the three are present. Those must be consecutive in this order.
  virtual Step project(const Window& window, Planes full, Planes banded, Address gates) const = 0;
  /// An empty step leaves the contraction to the matmul family.
  virtual Step contract(const Contraction&) const { return {}; }
  virtual Step output(const Window& window, Address t, Address gates) const = 0;
};

inline const Branch& full_operand(const Update& u) { return u.incoming ? u.a : u.b; }
inline const Branch& banded_operand(const Update& u) { return u.incoming ? u.b : u.a; }

class Pipeline : public Composite {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device& device) const final;
  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const final;

 private:
  virtual bool is_always_outgoing() const { return false; }
  /// The variant's own arguments that are worth trying. Throws Refusal, as stages() does.
  virtual std::vector<Arguments> own_candidates(const Update& update,
                                                const Device& device) const = 0;
  /// Takes the variant's own arguments out of `arguments`.
  virtual std::unique_ptr<Stages> stages(const Update& update, const Device& device,
                                         ArgumentReader& arguments,
                                         WorkspaceLayout& workspace) const = 0;
};

}  // namespace cudakern::trimul
