// A convolution's bias and a norm with fixed statistics, which together scale and shift a channel.
#pragma once

#include "core/image.hpp"

namespace cudakern::conv {

struct Affine {
  ChannelVector bias, mean, variance, norm_weight, norm_bias;
  double eps;
};

}  // namespace cudakern::conv
