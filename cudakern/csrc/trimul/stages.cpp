#include "trimul/stages.hpp"

#include <cmath>

#include "core/tensor_map.hpp"
#include "trimul/params.hpp"
#include "trimul/split.hpp"

namespace cudakern::trimul {
namespace {

using Shape = ResidentPipeline::Shape;
using Role = Packing::Role;

constexpr double kUsableL2 = 0.65;    // the share that keeps its lines while others stream by
constexpr float kLargestSum = 60000;  // fp16 ends at 65,504, and roundings need a little room
constexpr float kSplitLimit = 32768;  // t is fp32 then, so only a and b must fit

/// A variant's panels for one update, and the parts that they must be divided into.
struct Sizes {
  int operand_steps, gate_steps, project_steps, emit_steps;
  int x_step_bytes, t_step_bytes;
  int project_room;  // the steps that a block can hold
  int fewest_project_parts, fewest_emit_parts, most_emit_parts;

  /// Throws Refusal if the variant does not take the update.
  Sizes(const Shape& shape, const Update& u) {
    check(shape, u);
    auto step_bytes = [&](int64_t width) {
      return ceil_div(width, kSlabChannels) * shape.terms * kSlabBytes;
    };
    x_step_bytes = step_bytes(shape.streams_x ? u.c : shape.c);
    t_step_bytes = step_bytes(shape.streams_t ? u.h : shape.h);
    operand_steps = ceil_div(u.h, kStepChannels);
    gate_steps = ceil_div(u.gate_width(), kStepColumns);
    project_steps = 2 * operand_steps + (shape.recomputes_gate ? 0 : gate_steps);
    emit_steps = ceil_div(u.c, kStepColumns);
    project_room = shape.project.panel_bytes / (x_step_bytes + kConstantBytes);
    fewest_project_parts = ceil_div(project_steps, project_room);

    // A stage that recomputes the gate holds all of its weights.
    most_emit_parts = shape.recomputes_gate ? 1 : emit_steps;
    fewest_emit_parts =
        ceil_div(emit_steps, shape.emit.panel_bytes / (t_step_bytes + kConstantBytes));
  }

 private:
  static void check(const Shape& shape, const Update& u) {
    Precision own = shape.terms == 2             ? Precision::f32
                    : shape.dtype == DType::bf16 ? Precision::bf16
                                                 : Precision::f16;
    if (u.precision != own) {
      throw Refusal("computes to " + precision_name(own) + ", not " + precision_name(u.precision));
    }
    if (u.scope != Scope::all && own != Precision::bf16) {
      throw Refusal("does not run a stage alone, since it scales the planes");
    }
    if (u.c > shape.c || u.h > shape.h) {
      throw Refusal("takes C up to " + std::to_string(shape.c) + " and H up to " +
                    std::to_string(shape.h));
    }
    if (u.out.dtype == DType::f64) throw Refusal("does not write float64");
    for (const Pixels& pixels : {u.x, u.mask, u.out}) {
      if (std::max(pixels.row, pixels.column) >> 32) {
        throw Refusal("needs rows and columns less than 4 GiB apart");
      }
    }
    if (shape.streams_t) return;
    for (const Pixels& pixels : {u.x, u.out}) {
      if (pixels.dtype != shape.dtype && pixels.dtype != DType::f32) {
        throw Refusal("takes " + dtype_name(shape.dtype) + " or float32, not " +
                      dtype_name(pixels.dtype));
      }
      if (!pixels.vectors) throw Refusal("needs contiguous channels, in aligned runs of 16 bytes");
    }
    if (u.h % 2) throw Refusal("needs an even H");
    if (u.residual && u.x.dtype != u.out.dtype) throw Refusal("needs a residual of out's dtype");
  }
};

int take_parts(ArgumentReader& arguments, const std::string& name, int fewest, int most) {
  int parts = arguments.take(name, 0, most);
  if (parts && parts < fewest) throw Refusal("needs " + name + " from " + std::to_string(fewest));
  return std::max(parts, fewest);
}

/// What a block must hold if the parts take turns: see Walk::share().
int most_steps_in_turns(int steps, int parts) {
  int64_t most = 0;
  for (int i = 0; i < parts; ++i) {
    most = std::max(most, ceil_div((i + 1) * steps, parts) - i * steps / parts);
  }
  return most;
}

class ResidentStages : public Stages {
 public:
  ResidentStages(const Shape& shape, const Update& update, const Device& device,
                 ArgumentReader& arguments, WorkspaceLayout& workspace)
      : shape_(shape), u_(update), device_(device), sizes_(shape, update) {
    const Sizes& s = sizes_;
    project_parts_ =
        take_parts(arguments, "project_parts", s.fewest_project_parts, s.project_steps);
    emit_parts_ = take_parts(arguments, "emit_parts", s.fewest_emit_parts, s.most_emit_parts);
    cached_ = arguments.take("cached", 0, shape.is_portable ? 0 : 2);
    auto reserve = [&](int64_t bytes) { return Address::in_workspace(workspace.reserve(bytes)); };
    auto panel = [&](int steps, int step_bytes) {
      return Panel{reserve(int64_t{steps} * step_bytes), reserve(steps * kConstantBytes), steps,
                   step_bytes};
    };
    x_panel_ = panel(2 * s.operand_steps + s.gate_steps, s.x_step_bytes);
    t_panel_ = panel(s.emit_steps, s.t_step_bytes);
    for (Address& each : unscales_) {
      if (shape.dtype == DType::f16) each = reserve(u_.h * sizeof(float));
    }
    if (shape.dtype == DType::f16 && u_.mask.slot == kMask && u_.mask.dtype != DType::boolean) {
      mask_peaks_ = reserve(kMaskPeaks * sizeof(float));
    }
    // The streamed kernels have vectors only for their own 16-bit type.
    for (Pixels* pixels : {&u_.x, &u_.out}) {
      pixels->vectors &= pixels->dtype == shape.dtype || pixels->dtype == DType::f32;
    }
  }

  Storage storage() const override {
    DType wide = shape_.terms == 2 ? DType::f32 : shape_.dtype;
    int gates = shape_.recomputes_gate ? 0 : sizes_.gate_steps * kStepColumns;
    return {shape_.dtype, shape_.terms, wide, gates * dtype_bytes(wide), cached_ == 2};
  }

  Step prepare() const override {
    int c = u_.c, h = u_.h, steps = sizes_.operand_steps;
    Pack pack{{}, shape_.dtype, shape_.terms};
    pack.operand_limit = shape_.terms == 2 ? kSplitLimit : std::sqrt(kLargestSum / u_.n);
    pack.mask_peaks = mask_peaks_, pack.mask = u_.mask;
    pack.items = u_.items, pack.n = u_.n;
    for (int i : {0, 1}) {
      const Branch& branch = i == 0 ? whole_of(u_) : block_of(u_);
      Panel panel = x_steps(i * steps, steps);
      pack.packings[2 * i] = {Role::value, branch.value,  u_.norm_in,  h,
                              c,           kNaturalRun,   u_.x.run,    panel,
                              0,           kStepChannels, unscales_[i]};
      pack.packings[2 * i + 1] = {
          Role::gate, branch.gate,   u_.norm_in,   h, c, kNaturalRun, u_.x.run,
          panel,      kStepChannels, kStepChannels};
    }
    int gate_run = u_.hidden_gate ? t_run() : u_.out.run;
    pack.packings[4] = {Role::gate, u_.g_out,     u_.norm_in, int(u_.gate_width()), c, gate_run,
                        u_.x.run,   gate_panel(), 0,          kStepColumns};
    Role role = u_.hidden_gate ? Role::output_after_gate : Role::output;
    pack.packings[5] = {role,       u_.p_out, u_.norm_out, c, h,
                        u_.out.run, t_run(),  t_panel_,    0, kStepColumns};
    return [pack](const Call& call) { pack.enqueue(call); };
  }

  Step project(const Window& window, Planes whole, Planes block, Address gates) const override {
    bool has_whole = whole.term_bytes > 0, has_block = block.term_bytes > 0;
    ProjectParams fixed{};
    fixed.x = window.crop(u_.x), fixed.mask = window.crop(u_.mask);
    fixed.mask_peaks = mask_peaks_;
    fixed.eps = u_.eps;
    int each = sizes_.operand_steps;
    fixed.first_step = has_whole ? 0 : has_block ? each : 2 * each;
    int end = gates.slot != Address::kAbsent ? sizes_.project_steps : has_block ? 2 * each : each;
    int steps = end - fixed.first_step;
    fixed.panel = x_steps(fixed.first_step, steps);
    fixed.gates = gates, fixed.gate_steps = sizes_.gate_steps;
    // A launch of only some steps takes its share of the parts.
    int parts = std::max<int>(ceil_div(steps, sizes_.project_room),
                              project_parts_ * steps / sizes_.project_steps);
    fixed.sharing = sharing(window, parts);
    if (cached_ && parts == 1 && !shape_.streams_x) fixed.x.policy = sm90::kEvictFirst;
    if (most_steps_in_turns(steps, parts) <= sizes_.project_room) fixed.sharing.turns = parts;

    // The contraction starts with the first channels, so those are the ones to keep in L2.
    int64_t plane_bytes = window.plane() * dtype_bytes(shape_.dtype);
    int64_t channel_bytes = 2 * shape_.terms * window.items * plane_bytes;
    int64_t cached = cached_ ? kUsableL2 * device_.l2_bytes / channel_bytes : u_.h;
    fixed.planes = {whole.first,
                    block.first,
                    plane_bytes,
                    {whole.term_bytes, block.term_bytes},
                    int(u_.h),
                    sizes_.operand_steps,
                    int(std::min(cached, u_.h))};
    // Blocks that start one by one, as SMs fall free, lose their usual places. A large contraction
    // is then up to 40% slower, so only a small one is let in early.
    fixed.admits_early = cached_ == 2 || !has_block;

    return [=, shape = shape_](const Call& call) {
      ProjectParams p = fixed;
      bind_all(call, p.x, p.mask, p.mask_peaks, p.panel, p.planes.whole, p.planes.block, p.gates);
      launch(shape.project, p, call, !shape.is_portable);
    };
  }

  Step contract(const Contraction& contraction) const override {
    return shape_.split ? split_contraction(contraction, u_.h, device_, *shape_.split) : Step{};
  }

  Step emit(const Window& window, Address t, Address gates) const override {
    EmitParams fixed{};
    fixed.sharing = sharing(window, emit_parts_);
    fixed.t = window.planes(t, storage().t, u_.h);
    fixed.t.run = t_run();
    fixed.x = window.crop(u_.x), fixed.out = window.crop(u_.out);
    if (u_.residual) {
      fixed.residual = fixed.x;
      fixed.residual.vectors &= fixed.x.run == fixed.out.run;
      fixed.residual.run = fixed.out.run;
    }
    fixed.eps = u_.eps;
    fixed.panel = t_panel_, fixed.gate_panel = gate_panel();
    fixed.gates = gates, fixed.gate_steps = sizes_.gate_steps;
    fixed.hidden_gate = u_.hidden_gate;
    fixed.norm = u_.norm_out;
    if (cached_) {
      Pixels& last_x = u_.residual ? fixed.residual : fixed.x;
      fixed.out.policy = sm90::kEvictFirst;
      if (emit_parts_ == 1) last_x.policy = fixed.t.policy = sm90::kEvictFirst;
    }
    // Discarding costs time too, so it pays only while all of t is still in L2.
    bool has_stayed = window.items * fixed.t.item < kUsableL2 / 2 * device_.l2_bytes;
    bool is_alone = u_.scope == Scope::emit;  // t is the caller's, and the pack comes just before
    fixed.discards_t =
        cached_ == 2 && has_stayed && emit_parts_ == 1 && !shape_.streams_t && !is_alone;
    std::copy_n(unscales_, 2, fixed.unscales);
    fixed.mask_peaks = mask_peaks_;
    TensorMapShape map{dtype_bytes(shape_.dtype),
                       {window.plane(), u_.h, window.items, 1},
                       {window.plane(), window.plane() * u_.h},
                       {kTilePixels, shape_.h}};

    return [=, shape = shape_](const Call& call) {
      EmitParams p = fixed;
      bind_all(call, p.t, p.x, p.residual, p.out, p.panel, p.gate_panel, p.gates, p.norm,
               p.unscales[0], p.unscales[1], p.mask_peaks);
      if (!shape.streams_t && !shape.is_portable) p.t_map = map.encode(p.t.data);
      launch(shape.emit, p, call, !shape.is_portable && !is_alone);
    };
  }

 private:
  /// ldmatrix gives t's channels in their own order.
  int t_run() const { return shape_.streams_t ? 4 : kNaturalRun; }

  Panel x_steps(int first, int count) const {
    return {x_panel_.matrices.after(int64_t{first} * x_panel_.step_bytes),
            x_panel_.constants.after(first * kConstantBytes), count, x_panel_.step_bytes};
  }

  Panel gate_panel() const { return x_steps(2 * sizes_.operand_steps, sizes_.gate_steps); }

  /// No block is without a tile, so each outlives the loading of its weights.
  Sharing sharing(const Window& window, int parts) const {
    int workers = std::clamp<int64_t>(device_.sm_count / parts, 1, window.tiles());
    return {window.grid(), cutlass::FastDivmod(parts), workers, 1};
  }

  /// A stage that reads its weights at once, as a portable one does, must not overlap the pack.
  template <class Params>
  static void launch(const ResidentPipeline::Stage& stage, const Params& params, const Call& call,
                     bool overlaps) {
    unsigned blocks = params.sharing.workers * params.sharing.parts.divisor;
    stage.entry->launch({blocks, unsigned(stage.warpgroups * kWarpgroupThreads), 1, overlaps},
                        &params, call);
  }

  Shape shape_;
  Update u_;
  Device device_;
  Sizes sizes_;
  int project_parts_, emit_parts_, cached_;
  Panel x_panel_, t_panel_;
  Address unscales_[2], mask_peaks_;
};

}  // namespace

std::vector<Arguments> ResidentPipeline::offers(const Update& update, const Device& device) const {
  Sizes sizes(shape_, update);
  // More parts are worth a try while the tiles leave warpgroups idle.
  auto to_try = [&](const Stage& stage, int fewest, int most) {
    std::vector<int> found{fewest};
    int64_t tiles = whole_window(update).tiles(), seats = device.sm_count * stage.warpgroups;
    while (2 * found.back() <= most && tiles * found.back() < seats) {
      found.push_back(2 * found.back());
    }
    return found;
  };
  // The size of a and b, over that of L2.
  double operands = 2.0 * whole_window(update).tiles() * kTilePixels * update.h * shape_.terms *
                    dtype_bytes(shape_.dtype) / device.l2_bytes;
  std::vector<int> levels = shape_.is_portable || update.frugal || operands > 10 ? std::vector{0}
                            : operands > 2                                       ? std::vector{0, 1}
                            : operands > kUsableL2 / 2                           ? std::vector{1, 2}
                                                                                 : std::vector{2};
  std::vector<Arguments> found;
  for (int project : to_try(shape_.project, sizes.fewest_project_parts, sizes.project_steps)) {
    for (int emit : to_try(shape_.emit, sizes.fewest_emit_parts, sizes.most_emit_parts)) {
      for (int cached : levels) {
        found.push_back({{"project_parts", project}, {"emit_parts", emit}, {"cached", cached}});
      }
    }
  }
  return found;
}

std::unique_ptr<Stages> ResidentPipeline::stages(const Update& update, const Device& device,
                                                 ArgumentReader& arguments,
                                                 WorkspaceLayout& workspace) const {
  return std::make_unique<ResidentStages>(shape_, update, device, arguments, workspace);
}

}  // namespace cudakern::trimul
