// The kernels that pack the bias and the mask, and that copy an operand: see tiles.hpp.
#include <cfloat>

#include "attention/mask.cuh"
#include "attention/tile_coord.cuh"
#include "core/aligned_vector.cuh"
#include "core/driver.hpp"
#include "core/overlap.cuh"

namespace cudakern::attention {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

struct PackParams {
  Attention attention;
  Tiles tiles;
  float unit;
  unsigned mask_blocks, bias_blocks;  // any later blocks take the values
};

/// The block packs one tile, and each of its halves a step. With kHeads of 4 it packs a quarter of
/// the tiles of four heads instead, which one load gives.
template <class Element, int kHeads>
__device__ void pack_bias(const Attention& a, const Tiles& tiles, float unit, int tile) {
  constexpr int kEach = 16 / kHeads;
  using Heads = AlignedVector<Element, kHeads>;
  TileCoord own(tiles, tile);
  int part = own.head % kHeads, head = own.head - part;
  float values[kHeads][kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    int query = min(own.query(i), a.queries - 1), key = own.key(kEach * part + i);
    const char* at = a.bias.data + a.bias.offset(head / a.heads, 0, head % a.heads, query);
    Heads given =
        Heads::load(reinterpret_cast<const Element*>(at + min(key, a.keys - 1) * a.bias.channel));
#pragma unroll
    for (int j = 0; j < kHeads; ++j) {
      // The lowest float is a common mask, and must stay finite.
      float scaled = given[j] * unit,
            finite = isinf(scaled) && !isinf(given[j]) ? copysignf(FLT_MAX, scaled) : scaled;
      values[j][i] = key < a.keys ? finite : -INFINITY;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int j = 4 * i / kEach, first = 4 * i % kEach;
    int64_t index = tile + int64_t{j - part} * tiles.key_tiles * tiles.query_tiles;
    const float* from = &values[j][first];
    reinterpret_cast<float4*>(tiles.bias.data +
                              index * kBiasTileBytes)[own.vector(part + first / 4)] = {
        from[0], from[1], from[2], from[3]};
  }
}

/// The models' biases have their heads last. Neighbouring blocks then take the heads of one tile,
/// so that memory is read once.
template <class Element>
__device__ void pack_bias(const Attention& a, const Tiles& tiles, float unit, int block) {
  const HeadTensor& bias = a.bias;
  if (bias.head != sizeof(Element)) return pack_bias<Element, 1>(a, tiles, unit, block);
  int head_tiles = tiles.key_tiles * tiles.query_tiles, place = block / a.heads;
  int tile = (place / head_tiles * a.heads + block % a.heads) * head_tiles + place % head_tiles;
  uint64_t offsets = reinterpret_cast<uint64_t>(bias.data) | bias.batch | bias.position |
                     bias.channel | a.heads * sizeof(Element);
  offsets % (4 * sizeof(Element)) ? pack_bias<Element, 1>(a, tiles, unit, tile)
                                  : pack_bias<Element, 4>(a, tiles, unit, tile);
}

/// A warp packs one row, and a lane two neighbouring keys of each tile. Padding repeats the last
/// row, and keeps the keys past the last one.
__device__ void pack_mask(const Attention& a, const Tiles& tiles, int index) {
  int batch = index / tiles.rows, row = index % tiles.rows, lane = threadIdx.x % 32;
  if (batch >= a.batch) return;
  RowMask mask(a, batch, min(row, a.rows - 1));
  int last_kept = -1, first_masked = INT_MAX;
#pragma unroll 4
  for (int tile = 0; tile < tiles.key_tiles; ++tile) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int key = tile * kTileKeys + 2 * lane + i, nearest = min(key, a.keys - 1);
      bool keeps = mask.keeps(nearest);
      keeps ? last_kept = nearest : first_masked = min(first_masked, nearest);
      word |= keeps || key >= a.keys ? 0xffff << 16 * i : 0;
    }
    reinterpret_cast<uint32_t*>(tiles.mask_at(batch, tile, row))[lane % 4 * 8 + lane / 4] = word;
  }
  int steps = (__reduce_max_sync(~0u, last_kept) + kStepKeys) / kStepKeys;
  bool has_holes = __reduce_min_sync(~0u, first_masked) / kStepKeys < steps;
  if (lane == 0) *tiles.summary_at(batch, row) = {steps, has_holes};
}

/// The block transposes one tile of one row, and rounds it. A warp takes 8 keys, and a lane a
/// channel.
__device__ void pack_values(const Attention& a, const Tiles& tiles, int index) {
  int head = index % a.heads, key_tile = index / a.heads % tiles.key_tiles;
  index /= a.heads * tiles.key_tiles;
  int row = index % tiles.rows, batch = index / tiles.rows, warp = threadIdx.x / 32,
      channel = threadIdx.x % 32;
  int first = key_tile * kTileKeys + 8 * warp;
  const char* from = a.v.data + a.v.offset(batch, row, head, first) + channel * a.v.channel;
  uint32_t bits[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    bool is_inside = row < a.rows && first + i < a.keys && channel < a.width;
    float value = is_inside ? *reinterpret_cast<const float*>(from + i * a.v.position) : 0;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits[i]) : "f"(value));
  }
  auto* step = reinterpret_cast<uint4*>(tiles.values_at(batch * a.heads + head, key_tile, row) +
                                        warp / 4 * (kTransposedTileBytes / 2));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    step[8 * channel + ((warp % 4 * 2 + i) ^ channel % 8)] = {bits[i], bits[2 + i], bits[4 + i],
                                                              bits[6 + i]};
  }
  reinterpret_cast<float2*>(step + 8 * kTransposedWidth)[threadIdx.x % kWarpgroupThreads] = {1, 1};
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackParams p) {
  wait_for_previous_kernel();
  admit_next_kernel();
  const Attention& a = p.attention;
  if (blockIdx.x < p.mask_blocks)
    return pack_mask(a, p.tiles, blockIdx.x * kWarps + threadIdx.x / 32);
  int tile = blockIdx.x - p.mask_blocks;
  if (tile >= p.bias_blocks) return pack_values(a, p.tiles, tile - p.bias_blocks);
  if (a.bias.dtype == DType::f32) return pack_bias<f32>(a, p.tiles, p.unit, tile);
  if (a.bias.dtype == DType::f64) return pack_bias<f64>(a, p.tiles, p.unit, tile);
  a.bias.dtype == DType::f16 ? pack_bias<f16>(a, p.tiles, p.unit, tile)
                             : pack_bias<bf16>(a, p.tiles, p.unit, tile);
}

struct CopyParams {
  HeadTensor from, to;
  int width;
  cutlass::FastDivmod vectors, positions, heads, rows;
  int64_t count;
};

/// A thread writes 16 bytes. Past the width they are zeros.
template <class From, class To>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyParams p) {
  constexpr int kCount = 16 / sizeof(To), kRun = 16 / sizeof(From);
  int64_t head_vectors = int64_t{p.vectors.divisor} * p.positions.divisor;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.count;
       i += gridDim.x * kThreads) {
    int batch, row, head, position, vector;
    p.vectors(position, vector, i % head_vectors), p.heads(row, head, i / head_vectors),
        p.rows(batch, row, row);
    const char* from =
        p.from.data + p.from.offset(batch, row, head, position) + vector * kCount * p.from.channel;
    int remaining = p.width - vector * kCount;
    float values[kCount];
    if (p.from.alignment >= 16 && p.from.channel == sizeof(From) && remaining >= kCount) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        values[j] = AlignedVector<From, kRun>::load(reinterpret_cast<const From*>(from) +
                                                    j / kRun * kRun)[j % kRun];
      }
    } else {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        values[j] =
            j < remaining ? float(*reinterpret_cast<const From*>(from + j * p.from.channel)) : 0;
      }
    }
    AlignedVector<To, kCount>::round(values).store(reinterpret_cast<To*>(p.to.data) + i * kCount);
  }
}

template <class To>
const Entry& copy_entry(DType from) {
  static const Entry rounding(copy_kernel<f32, To>), keeping(copy_kernel<To, To>);
  return from == DType::f32 ? rounding : keeping;
}

}  // namespace

Step pack_tiles(const Attention& a, const Tiles& tiles, float unit) {
  int64_t mask_blocks = a.is_masked() ? ceil_div(int64_t{a.batch} * tiles.rows, kWarps) : 0;
  int64_t head_tiles = int64_t{a.batch} * a.heads * tiles.key_tiles,
          bias_blocks = head_tiles * tiles.query_tiles;
  int64_t blocks = mask_blocks + bias_blocks +
                   (tiles.values.slot == Address::kAbsent ? 0 : head_tiles * tiles.rows);
  return [=](const Call& call) {
    static const Entry entry(pack_kernel);
    PackParams p{a, tiles, unit, unsigned(mask_blocks), unsigned(bias_blocks)};
    bind_all(call, p.attention, p.tiles);
    entry.launch({unsigned(blocks), kThreads, 1, true}, &p, call);
  };
}

Step copy_heads(const Attention& a, int positions, const HeadTensor& from, const HeadTensor& to) {
  int vectors = to.position / 16;
  CopyParams fixed{
      from,      to,      a.width, vectors,
      positions, a.heads, a.rows,  int64_t{a.batch} * a.rows * a.heads * positions * vectors};
  const Entry& entry = to.dtype == DType::f32   ? copy_entry<f32>(from.dtype)
                       : to.dtype == DType::f16 ? copy_entry<f16>(from.dtype)
                                                : copy_entry<bf16>(from.dtype);
  return [fixed, &entry](const Call& call) {
    CopyParams p = fixed;
    bind_all(call, p.from, p.to);
    entry.launch({blocks_for(p.count, kThreads), kThreads}, &p, call);
  };
}

}  // namespace cudakern::attention
