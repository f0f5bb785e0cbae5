// Checks a trimul problem's tensors and options, and reads them into an Update.
#include "trimul/update.hpp"

#include <algorithm>

#include "core/arguments.hpp"

namespace cudakern::trimul {
namespace {

// Each layer's weight, which its bias follows.
constexpr int kNormIn = 2, kPIn = 4, kGIn = 6, kNormOut = 8, kPOut = 10, kGOut = 12, kPB = 14,
              kGB = 16;

constexpr Requirement require{"trimul"};

Layer from_row(Layer layer, int64_t row) {
  layer.weight.offset += row * layer.weight.row;
  layer.bias.offset += row * layer.bias.row;
  return layer;
}

Update read_update(const Problem& problem, int out_slot) {
  const auto& tensors = problem.tensors;
  require(tensors[kX] && tensors[kPOut] && tensors[out_slot],
          "takes x, a mask, eight layers' weights and biases, and out");
  Reader reader(problem, require);
  const Tensor &x = *tensors[kX], &out = *tensors[out_slot];
  require(out.shape == x.shape, "x and out must be [..., N, N, C]");
  require(tensors[kPOut]->rank() == 2, "p_out must be [C, H]");

  Update u{reader.numerics()};
  u.modes = reader.modes({out_slot}, true, kMask);
  u.items = u.modes.item.extent, u.rows = u.modes.row.extent, u.n = u.modes.column.extent;
  u.c = x.shape.back(), u.h = tensors[kPOut]->shape[1];
  require(std::min(u.c, u.h) >= 1 && std::max(u.c, u.h) <= 1 << 24, "C and H must be 1 to 2^24");
  u.incoming = option(problem, "incoming"), u.hidden_gate = option(problem, "hidden_gate");
  u.residual = option(problem, "residual"), u.low_memory = option(problem, "frugal");
  u.norm_in = reader.norm(kNormIn, u.c);
  u.norm_out = reader.norm(kNormOut, u.h);
  u.p_out = reader.layer(kPOut, u.c, u.h);
  u.g_out = reader.layer(kGOut, u.gate_width(), u.c);
  if (tensors[kPB]) {
    u.a = {reader.layer(kPIn, u.h, u.c), reader.layer(kGIn, u.h, u.c)};
    u.b = {reader.layer(kPB, u.h, u.c), reader.layer(kGB, u.h, u.c)};
  } else {
    u.a = {reader.layer(kPIn, 2 * u.h, u.c), reader.layer(kGIn, 2 * u.h, u.c)};
    u.b = {from_row(u.a.value, u.h), from_row(u.a.gate, u.h)};
  }

  u.x = reader.pairs(u.modes, kX), u.out = reader.pairs(u.modes, out_slot);
  u.mask = reader.mask(u.modes, kMask);
  u.spare_bytes = u.low_memory || !u.modes.outer.empty() ? 0 : dense_bytes(out);
  return u;
}

}  // namespace

DType working_dtype(const Update& u) { return u.dtype() == DType::f16 ? DType::f32 : u.dtype(); }

Update Update::transposed() const {
  Update result = *this;
  for (PairTensor* each : {&result.x, &result.mask, &result.out})
    std::swap(each->row, each->column);
  std::swap(result.a, result.b);
  result.incoming = !incoming;
  return result;
}

Update analyse(const Problem& problem) {
  bool is_stage = option(problem, "stage") != 0;
  bool is_project = option(problem, "stage") == double(Scope::project);
  require(int(problem.tensors.size()) == 1 + (is_project ? kStageA
                                              : is_stage ? kStageOut
                                                         : kOut),
          "takes x, a mask, eight layers' weights and biases, and out");
  if (!is_stage) {
    Update u = read_update(problem, kOut);
    require(u.rows == u.n, "x and out must be [..., N, N, C]");
    return u;
  }
  Update u = analyse_stage(problem, is_project ? kX : kStageOut);
  check_planes(problem, u, kStagePlanes);
  if (is_project) check_planes(problem, u, kStageA);
  if (!is_project) u.dropout = stage_pair_tensor(problem, kStageDropout);
  return u;
}

Update analyse_stage(const Problem& problem, int out_slot) {
  Update u = read_update(problem, out_slot);
  double stage = option(problem, "stage");
  require(stage == double(Scope::project) || stage == double(Scope::output),
          "stage must be 1 or 2");
  require(problem.tensors[kX]->rank() == 4 && !u.incoming && !u.low_memory,
          "a stage takes x as [B, R, N, C], and is neither incoming nor frugal");
  u.scope = Scope(int(stage));
  require((u.x.dtype == DType::f64) == (u.out.dtype == DType::f64), "float64 does not mix");
  return u;
}

PairTensor stage_pair_tensor(const Problem& problem, int slot) {
  const auto& tensor = problem.tensors[slot];
  require(!tensor || tensor->shape == problem.tensors[kX]->shape,
          "a gradient or a dropout mask must have x's shape");
  Reader reader(problem, require);
  return reader.pairs(reader.modes({slot}, true), slot);
}

void check_planes(const Problem& problem, const Update& u, int slot) {
  const auto& planes = problem.tensors[slot];
  std::vector<int64_t> shape{u.items, u.h, round_up(u.rows, kWarpPairs), round_up(u.n, kWarpPairs)};
  require(planes && planes->shape == shape && dense_bytes(*planes) == planes->span_bytes(),
          "planes must be dense, aligned, and [B, H, R, N] with R and N padded");
  require(planes->dtype == working_dtype(u),
          "planes must be bf16, fp32 or fp64, as the precision is");
}

Traits traits(const Problem& problem) {
  Update u = analyse(problem);
  Traits found{{"dtype", dtype_name(u.x.dtype)},
               {"out_dtype", dtype_name(u.out.dtype)},
               {"precision", precision_name(u.precision)},
               {"direction", u.incoming ? "incoming" : "outgoing"},
               {"gate", u.hidden_gate ? "hidden" : "output"},
               {"x", u.is_column_major() ? "columns" : "rows"},
               {"aligned", int64_t{u.x.vectors}},
               {"frugal", int64_t{u.low_memory}},
               {"batch", u.items},
               {"n", u.n},
               {"c", u.c},
               {"h", u.h}};
  if (u.scope != Scope::all) {
    found["stage"] = u.scope == Scope::project ? "project" : "emit";
    found["rows"] = u.rows;
  }
  return found;
}

}  // namespace cudakern::trimul
