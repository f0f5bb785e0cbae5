// See kernels.hpp. Each kernel's threads or warps stride over its work, and share nothing.
#include "msa/kernels.hpp"
#include "pairwise/vector_io.cuh"

namespace cudakern::msa {
namespace {

__device__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }
__device__ int64_t thread_of_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class Element>
__device__ Element* elements(const Address& address) {
  return reinterpret_cast<Element*>(address.data);
}

template <class Work>
__global__ void mask_kernel(const __grid_constant__ MaskParams p) {
  using Real = Real<Work>;
  for (int64_t i = thread_of_grid(); i < p.padded_n * p.depth; i += grid_threads()) {
    int residue = int(i) / p.depth, sequence = int(i) % p.depth;
    int64_t cell = residue * p.pitch + sequence, plane = p.padded_n * p.pitch;
    Work* b = elements<Work>(p.b) + cell;
    if (residue >= p.n) {
      for (int j = 0; j < p.b_width; ++j) b[j * plane] = Work(0);
      continue;
    }
    Real factor = read<Real>(p.mask, sequence * p.mask.row + residue * p.mask.column, 1);
    elements<Work>(p.present)[cell] = Work(factor);
    if (factor == 1) continue;
    Work* a = elements<Work>(p.a) + residue * p.pitch * p.a_width + sequence;
    for (int j = 0; j < p.a_width; ++j) a[j * p.pitch] = Work(factor * Real(a[j * p.pitch]));
    for (int j = 0; j < p.b_width; ++j) b[j * plane] = Work(factor * Real(b[j * plane]));
  }
}

template <class Stored>
__global__ void mean_kernel(const __grid_constant__ MeanParams p) {
  using Real = Real<Stored>;
  const Real* __restrict__ biases = elements<Real>(p.bias);
  for (int64_t pair = thread_of_grid() / 32; pair < p.pairs; pair += grid_threads() / 32) {
    int row, column;
    p.n(row, column, int(pair));
    char* __restrict__ out = p.out.data + row * p.out.row + column * p.out.column;
    const Real* __restrict__ sums = elements<Real>(p.sums) + pair * p.width;
    Real count = elements<Real>(p.counts)[pair] + Real(p.eps);
    if (count < Real(p.least)) count = p.least;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < p.width; i += 32) {
      Real sum = __ldg(sums + i), bias = __ldg(biases + i);
      Real mean = (p.divides_last ? sum + bias : sum) / count + (p.divides_last ? 0 : bias);
      *reinterpret_cast<Stored*>(out + i * p.out_channel) = Stored(mean);
    }
  }
}

template <class Work>
__global__ void softmax_kernel(const __grid_constant__ SoftmaxParams p) {
  using Real = Real<Work>;
  constexpr Real kMaskedLogit = -1e9;
  int lane = threadIdx.x % 32;
  for (int64_t row = thread_of_grid() / 32; row < p.rows; row += grid_threads() / 32) {
    // A lane reads back only what it wrote itself.
    Real *logits = elements<Real>(p.logits) + row * p.n, peak = -INFINITY, sum = 0;
    int64_t masks = row % p.n * p.mask.row;
    for (int i = lane; i < p.n; i += 32) {
      if (read<Real>(p.mask, masks + i * p.mask.column, 1) == 0) {
        logits[i] = p.inf ? logits[i] - Real(p.inf) : kMaskedLogit;
      }
      peak = fmax(peak, logits[i]);
    }
    for (int step = 1; step < 32; step *= 2) peak = fmax(peak, __shfl_xor_sync(~0u, peak, step));
    for (int i = lane; i < p.n; i += 32) sum += exp(logits[i] - peak);
    sum = sum_over_lanes<32>(sum);
    Work* weights = elements<Work>(p.weights) + row * p.padded_n;
    for (int i = lane; i < p.n; i += 32) weights[i] = Work(exp(logits[i] - peak) / sum);
  }
}

template <class Unit>
__global__ void exchange_kernel(const __grid_constant__ ExchangeParams p) {
  const Unit* from = elements<Unit>(p.to_heads ? p.by_cell : p.by_head);
  Unit* to = elements<Unit>(p.to_heads ? p.by_head : p.by_cell);
  int64_t first = int64_t{blockIdx.x} * blockDim.x * kExchangeUnits + threadIdx.x;
  for (; first < p.units; first += grid_threads() * kExchangeUnits) {
    Unit held[kExchangeUnits];
    int places[kExchangeUnits];
#pragma unroll
    for (int i = 0; i < kExchangeUnits; ++i) {
      int by_cell = min(first + i * blockDim.x, int64_t{p.units - 1}), cell, rest, head, unit;
      p.cell_units(cell, rest, by_cell);
      p.head_units(head, unit, rest);
      int by_head = (head * p.cells + cell) * p.head_units.divisor + unit;
      held[i] = from[p.to_heads ? by_cell : by_head], places[i] = p.to_heads ? by_head : by_cell;
    }
#pragma unroll
    for (int i = 0; i < kExchangeUnits; ++i) {
      if (first + i * blockDim.x < p.units) to[places[i]] = held[i];
    }
  }
}

}  // namespace

const Entry& mask_entry(DType dtype) {
  return entry_for<true>(dtype, [](auto work) { return mask_kernel<decltype(work)>; });
}

const Entry& mean_entry(DType dtype) {
  return entry_for<true>(dtype, [](auto stored) { return mean_kernel<decltype(stored)>; });
}

const Entry& softmax_entry(DType dtype) {
  return entry_for<true>(dtype, [](auto work) { return softmax_kernel<decltype(work)>; });
}

const Entry& exchange_entry(int unit_bytes) {
  static const Entry narrow(exchange_kernel<uint16_t>), wide(exchange_kernel<uint4>);
  return unit_bytes == sizeof(uint4) ? wide : narrow;
}

}  // namespace cudakern::msa
