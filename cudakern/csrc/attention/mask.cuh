// Reads one row of an attention's mask, whichever way it is given.
#pragma once

#include "attention/attention.hpp"
#include "pairwise/access.cuh"

namespace cudakern::attention {

class RowMask {
 public:
  __device__ RowMask(const Attention& a, int batch, int row)
      : mask_(a.mask),
        offset_(a.mask.offset(batch, row, 0, 0)),
        length_(read<double>(a.lengths, a.lengths.offset(batch, row, 0, 0), INFINITY)) {}

  __device__ bool has_no_length() const { return length_ <= 0; }

  __device__ bool keeps(int key) const {
    return key < length_ && read<double>(mask_, offset_ + key * mask_.channel, 1) != 0;
  }

 private:
  const HeadTensor& mask_;
  int64_t offset_;
  double length_;
};

}  // namespace cudakern::attention
