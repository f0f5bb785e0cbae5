// The matmul family's fitted prices, and the counts that they apply to.
#include "matmul/cost.hpp"

namespace cudakern::matmul {
namespace {

// The output of tools/fit_cost.py.
constexpr sm90::Prices kPrices{
    /*launch=*/2.25,
    /*multiply_ns=*/0.0147,
    /*throttle=*/0.295,
    /*operand_row_ns=*/0.463,
    /*solo_stage_ns=*/59,
    /*loaded_row_ns=*/0.75,
    /*l2_row_ns=*/0.926,
    /*latency_ns=*/819,
    /*tile=*/0.481,
    /*store_ns=*/0.0349,
    /*transposed_store_ns=*/0.0157,
    /*hidden_store=*/0.421,
    /*reduce=*/2.05,
    /*partial_megabyte=*/0.538,
    /*memory=*/1.15,
    /*step_sharpness=*/4.52,
    /*sharpness=*/2.89,
};

// The prices are fitted to unfused 16-bit products, so these are guesses that autotuning corrects.
// A part of the fusion costs as much as this many stores of the tile. A clamp costs nothing.
constexpr int kActivationStores = 2, kResidualStores = 2, kAuxStores = 1;
// As shares of the tensor cores' time for one product.
constexpr double kPromotionPenalty = 0.1, kSplittingPenalty = 0.3;
// A warpgroup transposes a stage of B in the time that this many rows of A take to multiply.
constexpr double kTranspositionRows = 144;
// A row that is rounded in registers takes as long as this many that wgmma reads itself.
constexpr int kRoundedRowReads = 4;
// For each of a cluster's layers, if there are several, and for each sum that a block sends.
constexpr double kLayerUs = 0.38, kSentValueUs = 7e-5;

}  // namespace

Sizes Sizes::of(const Analysis& analysis, const Gemm& gemm) {
  Sizes sizes{gemm.batch[0] * gemm.batch[1], gemm.m, gemm.n * (1 + analysis.has(kUp)), gemm.k};
  if (analysis.groups.mode) {
    int64_t& divided = analysis.groups.mode == Groups::of_rows ? sizes.m : sizes.k;
    divided = ceil_div(divided, std::max<int64_t>(sizes.batch, 1));
  }
  return sizes;
}

double moved_bytes(const Analysis& analysis) {
  auto [batch, m, n, k] = Sizes::of(analysis, analysis.gemm);
  auto bytes = [&](Role role) { return double(dtype_bytes(analysis.dtype(role))); };
  double outputs = double(m) * analysis.gemm.n * (1 + analysis.has(kResidual));
  return batch * ((m * bytes(kA) + n * bytes(kB)) * k + outputs * bytes(kOut));
}

double pack_us(const Operands& operands, const Device& device) {
  auto time_of = [&](const Operand& operand) {
    const std::optional<Pack>& pack = operand.pack();
    return pack ? 2 + 2.5e6 * pack->source_bytes() / device.bytes_per_second : 0;
  };
  return time_of(operands.a) + time_of(operands.b) + (operands.up ? time_of(*operands.up) : 0);
}

sm90::Counts count(const Shape& shape, const Analysis& analysis, const Sm90Launch& launch,
                   const Device& device) {
  auto [batch, m, n, k] = Sizes::of(analysis, launch.gemm);
  sm90::Cluster cluster = launch.cluster;
  double rows = std::min<int64_t>(m, shape.m), columns = std::min<int64_t>(n, shape.n);
  int loaded_terms = launch.splits_terms ? 1 : terms(shape.arithmetic);
  double products = 2 * terms(shape.arithmetic) - 1 +
                    (shape.arithmetic == Arithmetic::fp8) * kPromotionPenalty +
                    launch.splits_terms * kSplittingPenalty;
  int warpgroups = shape.schedule == sm90::Schedule::coop ? 2 : 1;
  double transposition = launch.transposes_stages * kTranspositionRows / warpgroups;

  sm90::Counts c{};
  c.stages = shape.stages;
  c.pingpong = shape.schedule == sm90::Schedule::pingpong;
  c.solo = shape.schedule == sm90::Schedule::solo;
  c.stage_steps = shape.k * element_bytes(shape.arithmetic) / 128.;
  c.steps = ceil_div(k, int64_t{shape.k} * launch.split * cluster.k) * c.stage_steps;
  c.waves = ceil_div(launch.items, resident_clusters(device, cluster));
  c.busy = double(launch.items) * cluster.size() / (c.waves * device.sm_count);
  int width = shape.n - launch.skipped_columns;
  c.tile_area = (shape.m * products + transposition) * width;
  int a_width = 1 + shape.rounds_a;
  c.operand_rows =
      shape.m / 64. * (64 * (shape.rounds_a ? kRoundedRowReads : 1) + width * products);
  c.loaded_rows = rows * a_width + columns * loaded_terms;
  c.l2_rows = rows * a_width / cluster.n + columns * loaded_terms / cluster.m;
  c.memory_us = 1e6 * moved_bytes(analysis) / device.bytes_per_second;
  c.other_us = launch.pack_us;
  if (cluster.k > 1)
    c.other_us += kLayerUs * cluster.k + kSentValueUs * shape.m * shape.n * (1 - 1. / cluster.k);

  c.stored_area = rows * columns / (1 + analysis.has(kUp));
  c.split = launch.split > 1;
  if (c.split) {
    c.partial_megabytes = 4e-6 * launch.split * batch * m * n;
    return c;
  }
  c.stored_area *= 1 + kActivationStores * analysis.fusion.activation.is_curved() +
                   kResidualStores * analysis.has(kResidual) + kAuxStores * analysis.has(kAux);
  // A narrow tile stores aligned columns from its registers. That is as quick as by TMA, and the
  // prices were fitted with it counted so.
  auto tma_can_write = [&](const Gemm& view) {
    DType dtype = analysis.dtype(kOut);
    return dtype_bytes(dtype) == 2 && has_aligned_rows(view, analysis.alignment(kOut), dtype);
  };
  if (!tma_can_write(launch.gemm)) {
    c.transposed = tma_can_write(launch.gemm.swapped());
    c.direct = !c.transposed;
  }
  return c;
}

const sm90::Prices& Sm90Kernel::prices() const { return kPrices; }

}  // namespace cudakern::matmul
