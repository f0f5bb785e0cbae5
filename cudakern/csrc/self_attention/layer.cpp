// Lays out the workspace of a triangle attention layer, and plans its parts: see layer.hpp.
#include "self_attention/layer.hpp"

#include <cmath>

#include "attention/attention.hpp"
#include "core/composite.hpp"
#include "pairwise/bands.hpp"

namespace cudakern::self_attention {
namespace {

using namespace pairwise;

enum Slot {
  kX,
  kMask,
  kNorm,
  kQ = kNorm + 2,
  kK,
  kV,
  kBias,
  kGate,
  kOutput = kGate + 2,
  kDropout = kOutput + 2,
  kSaved
};

constexpr Requirement require{"self_attention"};
constexpr double kMaxBandRatio = 0.25;     // a frugal band's q, k and v, over x
constexpr double kMinBandBytes = 1 << 28;  // smaller bands would be bound by their launches
constexpr double kMaxBands = 32;           // each has plans of its own
constexpr int kBandStep = 4;               // rows that the attention's blocks take together

struct Sizes : Numerics {
  PairModes modes;
  int64_t items, rows, n, c, h, heads;
  bool is_bias_given;
  int out;  // its slot

  explicit Sizes(const Problem& problem) {
    out = problem.tensors.size() - 1;
    require(out == kSaved || out == kSaved + 1,
            "takes x, a mask, ten parameters, a dropout mask, perhaps o, and out");
    Reader reader(problem, require);
    static_cast<Numerics&>(*this) = reader.numerics();
    modes = reader.modes({kDropout, kSaved, out}, true, kMask);
    if (option(problem, "ending")) std::swap(modes.row, modes.column);
    items = modes.item.extent, rows = modes.row.extent, n = modes.column.extent,
    c = reader.tensor(kX).shape.back();
    const Tensor &q = reader.tensor(kQ), &bias = reader.tensor(kBias);
    is_bias_given = bias.rank() == 4;
    require((rows == n || is_bias_given) && reader.tensor(out).shape.back() == c,
            "x and out must be [..., N, N, C]");
    heads = bias.rank() >= 2 ? bias.shape[is_bias_given] : 0;
    require(q.rank() == 2 && heads > 0 && q.shape[0] % heads == 0,
            "the weights of q and the bias must be [heads * D, C] and [heads, C]");
    h = q.shape[0];
    const Tensor& o = reader.tensor(kSaved);
    require(!saves() || (o.dtype == dtype() && o.shape.back() == h && o.strides.back() == 1),
            "o is unfit");
    reader.norm(kNorm, c), reader.layer(kGate, h, c), reader.layer(kOutput, c, h);
    for (int slot : {kQ, kK, kV, kBias}) {
      std::vector<int64_t> shape{slot == kBias ? heads : h, c};
      if (slot == kBias && is_bias_given) shape = {items, heads, n, n};
      require(reader.tensor(slot).shape == shape, "a parameter's shape or dtype is unfit");
    }
  }

  bool saves() const { return out != kSaved; }

  /// Of q, k or v.
  int64_t row_bytes() const { return items * n * h * dtype_bytes(dtype()); }
};

class Planner {
 public:
  Planner(const Problem& problem, const Delegate& delegate, int bands)
      : problem_(problem), delegate_(delegate), s_(problem), is_frugal_(option(problem, "frugal")) {
    if (bands == 0) {
      double x_bytes =
          double(s_.items) * s_.rows * s_.n * s_.c * dtype_bytes(problem.tensors[kX]->dtype);
      double most = std::max(kMaxBandRatio * x_bytes, kMinBandBytes);
      bands =
          is_frugal_ ? std::min(std::ceil(3.0 * s_.rows * s_.row_bytes() / most), kMaxBands) : 1;
    }
    band_rows_ = std::min(round_up(ceil_div(s_.rows, bands), kBandStep), s_.rows);

    // With one band, out is not written until k has been read.
    int64_t bytes = band_rows_ * s_.row_bytes();
    bool holds_k = band_rows_ == s_.rows && !is_frugal_ && s_.modes.outer.empty() &&
                   dense_bytes(*problem.tensors[s_.out]) >= bytes;
    q_ = reserve(bytes), k_ = holds_k ? Address{s_.out} : reserve(bytes), v_ = reserve(bytes);
    o_ = s_.saves() || s_.h / s_.heads <= attention::kMaxWidthInPlace ? q_ : reserve(bytes);
    if (s_.is_bias_given) {
      bias_ = whole(kBias)->transposed(1, 2).transposed(2, 3);
      return;
    }
    DType real = s_.precision == Precision::f64 ? DType::f64 : DType::f32;
    int64_t plane = s_.n * s_.n;
    bias_ = {
        reserve(s_.items * s_.heads * plane * dtype_bytes(real)),
        {real, {s_.items, s_.n, s_.n, s_.heads}, {s_.heads * plane, s_.n, 1, plane}, 16, false}};
  }

  Launches launches() {
    if (band_rows_ < s_.rows && !s_.is_bias_given) project(0, s_.n, true, false);
    for (int64_t first = 0; first < s_.rows; first += band_rows_) {
      int64_t rows = std::min(band_rows_, s_.rows - first);
      project(first, rows, rows == s_.rows && !s_.is_bias_given, true);
      attend(first, rows);
      gate_and_project(first, rows);
    }
    int64_t bytes = 0;
    for (const Part& part : parts_) bytes = std::max(bytes, part.workspace_bytes());
    int64_t scratch = workspace_.reserve(bytes);
    return {workspace_.bytes(), s_.modes.repeated([scratch, parts = parts_](const Call& call) {
              for (const Part& part : parts) part.enqueue(call, call.workspace + scratch);
            })};
  }

 private:
  void project(int64_t first, int64_t rows, bool has_bias, bool has_qkv) {
    Operands operands{pairs(kX, first, rows), whole(kNorm), whole(kNorm + 1)}, outputs;
    auto add = [&](int weight, const Operand& output) {
      operands.insert(operands.end(), {whole(weight), std::nullopt});
      outputs.push_back(output.written());
    };
    if (has_bias) add(kBias, bias_);
    if (has_qkv) add(kQ, band(q_, rows)), add(kK, band(k_, rows)), add(kV, band(v_, rows));
    operands.insert(operands.end(), outputs.begin(), outputs.end());
    parts_.emplace_back(delegate_, "projection", operands, problem_.options);
  }

  void attend(int64_t first, int64_t rows) {
    int64_t width = s_.h / s_.heads;
    auto by_head = [&](Operand found) {
      std::vector<int64_t> by = found.tensor.strides;
      found.tensor.shape = {s_.items, rows, s_.heads, s_.n, width};
      found.tensor.strides = {by[0], by[1], width, by[2], 1};
      return found;
    };
    Operand bias = bias_.transposed(2, 3).transposed(1, 2).with_mode_at(1);
    if (option(problem_, "transpose_bias")) bias = bias.transposed(3, 4);
    std::optional<Operand> mask;
    if (problem_.tensors[kMask]) mask = pairs(kMask, first, rows).with_mode_at(2).with_mode_at(2);
    parts_.emplace_back(
        delegate_, "attention",
        Operands{by_head(band(q_, rows)),
                 by_head(band(k_, rows)),
                 by_head(band(v_, rows)),
                 bias,
                 mask,
                 {},
                 by_head(values(first, rows)).written()},
        Options{
            {"scale", 1 / std::sqrt(double(width))}, {"tf32", s_.is_tf32}, {"frugal", is_frugal_}});
  }

  void gate_and_project(int64_t first, int64_t rows) {
    Options options = problem_.options;
    options["activation"] = Activation::sigmoid;
    std::optional<Operand> dropout;
    if (problem_.tensors[kDropout]) dropout = pairs(kDropout, first, rows);
    parts_.emplace_back(delegate_, "transition",
                        Operands{pairs(kX, first, rows),
                                 whole(kNorm),
                                 whole(kNorm + 1),
                                 {},
                                 {},
                                 whole(kGate),
                                 whole(kGate + 1),
                                 whole(kOutput),
                                 whole(kOutput + 1),
                                 {},
                                 values(first, rows),
                                 dropout,
                                 pairs(s_.out, first, rows)},
                        options);
  }

  Address reserve(int64_t bytes) { return Address::in_workspace(workspace_.reserve(bytes)); }

  std::optional<Operand> whole(int slot) const {
    if (!problem_.tensors[slot]) return std::nullopt;
    return Operand{{slot}, *problem_.tensors[slot]};
  }

  /// Some rows of x, a mask, o or out, as (item, row, column) and then any channels.
  Operand pairs(int slot, int64_t first, int64_t rows) const {
    const Tensor& own = *problem_.tensors[slot];
    const PairModes& modes = s_.modes;
    int64_t offset = first * modes.row.strides[slot];
    Tensor part{
        own.dtype, {s_.items, rows, s_.n}, {}, alignment_after(own.alignment, offset), own.written};
    for (const Mode* mode : {&modes.item, &modes.row, &modes.column}) {
      part.strides.push_back(mode->strides[slot] / dtype_bytes(own.dtype));
    }
    for (const Mode& mode : modes.outer) {
      part.alignment = alignment_after(part.alignment, mode.strides[slot]);
    }
    if (slot != kMask)
      part.shape.push_back(own.shape.back()), part.strides.push_back(own.strides.back());
    return {{slot, offset}, part};
  }

  Operand values(int64_t first, int64_t rows) const {
    Operand found = s_.saves() ? pairs(kSaved, first, rows) : band(o_, rows);
    return found.tensor.written = false, found;
  }

  /// A band of q, k, v or o.
  Operand band(Address at, int64_t rows) const {
    return {at,
            {s_.dtype(),
             {s_.items, rows, s_.n, s_.h},
             {rows * s_.n * s_.h, s_.n * s_.h, s_.h, 1},
             16,
             false}};
  }

  const Problem& problem_;
  const Delegate& delegate_;
  Sizes s_;
  bool is_frugal_;
  int64_t band_rows_;
  WorkspaceLayout workspace_;
  Address q_, k_, v_, o_;
  Operand bias_;  // (item, row, column, head)
  std::vector<Part> parts_;
};

class ComposedLayer : public Composite {
 public:
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    Sizes(problem).modes.window().check();
    return {{{"bands", 0}}};
  }

  /// It is the only variant.
  double estimate(const Problem&, const Device&, const Arguments&) const override { return 0; }

  Composition compose(const Problem& problem, const Device& device, const Arguments& arguments,
                      const Delegate& delegate) const override {
    candidates(problem, device);
    return {Planner(problem, delegate, bands_asked(arguments)).launches()};
  }
};

}  // namespace

Traits traits(const Problem& problem) {
  Sizes s(problem);
  return {{"dtype", dtype_name(problem.tensors[kX]->dtype)},
          {"precision", precision_name(s.precision)},
          {"node", option(problem, "ending") ? "ending" : "starting"},
          {"batch", s.items},
          {"n", s.n},
          {"c", s.c},
          {"h", s.h},
          {"heads", s.heads}};
}

const Kernel& composed_kernel() {
  static const ComposedLayer kernel;
  return kernel;
}

}  // namespace cudakern::self_attention
