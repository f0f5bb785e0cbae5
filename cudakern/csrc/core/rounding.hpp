// Float32 weights in a 16-bit problem, as under autocast.
//
// The option "rounded" has a bit for each such tensor. A variant that can read them derives from
// ReadsFloat32. For any other, the plan first rounds them into its workspace.
#pragma once

#include "core/kernel.hpp"

namespace cudakern {

struct ReadsFloat32 {
  virtual ~ReadsFloat32() = default;
};

class RoundingPass {
 public:
  static constexpr int kMaxTensors = 4, kMaxModes = 8;

  /// A tensor's modes by rising stride, merged where they can be. Its copy is dense in that order.
  struct Source {
    int index, modes;
    int64_t count, extents[kMaxModes], strides[kMaxModes];
  };

  /// They are rounded to the dtype of the first tensor that is not one of them.
  explicit RoundingPass(Problem given);

  bool is_needed() const { return !sources_.empty(); }
  /// The problem with the copies in their tensors' places, and without the option.
  const Problem& problem() const { return problem_; }
  double microseconds(const Device& device) const;
  /// The launches for the given problem, from those for problem().
  Launches before(Launches rest) const;

 private:
  Problem problem_;
  DType dtype_ = DType::f32;
  std::vector<Source> sources_;
};

}  // namespace cudakern
