// The tensor-core variants' candidates, cost estimate and launches: see stages.hpp.
#include "trimul/stages.hpp"

#include "core/tensor_map.hpp"
#include "pairwise/cost.hpp"
#include "trimul/params.hpp"
#include "trimul/split.hpp"

namespace cudakern::trimul {
namespace {

using Shape = ResidentPipeline::Shape;

constexpr double kUsableL2 = 0.65;  // the fraction that stays cached while other data streams
/// For one term and for two. With a smaller peak, the rounding of fp16's subnormals would matter.
constexpr float kMinPeaks[] = {0x1p-2f, 0x1p3f};

/// A variant's panels for one update, and the parts that they must be divided into.
struct Sizes {
  int operand_steps, gate_steps, project_steps, output_steps;
  Depth x, t;
  int max_project_steps;  // the steps that a block can hold
  int min_project_parts, min_output_parts, max_output_parts;

  /// Throws Refusal if the variant does not take the update.
  Sizes(const Shape& shape, const Update& u) {
    check(shape, u);
    x = {shape, shape.streams_x ? u.c : shape.c, shape.streams_x, 1};
    t = {shape, shape.streams_t ? u.h : shape.h, shape.streams_t, shape.is_scaled() ? 2 : 1};
    operand_steps = ceil_div(u.h, kStepChannels);
    gate_steps = ceil_div(u.gate_width(), kStepColumns);
    project_steps = 2 * operand_steps + (shape.recomputes_gate ? 0 : gate_steps);
    output_steps = ceil_div(u.c, kStepColumns);
    max_project_steps = x.steps_in(shape.project.panel_bytes);
    min_project_parts = ceil_div(project_steps, max_project_steps);

    // A stage that recomputes the gate holds all of its weights.
    max_output_parts = shape.recomputes_gate ? 1 : output_steps;
    min_output_parts = ceil_div(output_steps, t.steps_in(shape.output.panel_bytes));
  }

 private:
  static void check(const Shape& shape, const Update& u) {
    shape.check(u.precision);
    if (u.c > shape.c || u.h > shape.h) {
      throw Refusal("takes C up to " + std::to_string(shape.c) + " and H up to " +
                    std::to_string(shape.h));
    }
    if (u.out.dtype == DType::f64) throw Refusal("does not write float64");
    shape.check(u.mask, false);
    for (const PairTensor& pairs : {u.x, u.out}) shape.check(pairs, !shape.streams_t);
    shape.check_dropout(u.dropout, u.out);
    if (shape.streams_t) return;
    if (u.h % 2) throw Refusal("needs an even H");
    if (u.residual && u.x.dtype != u.out.dtype) throw Refusal("needs a residual of out's dtype");
  }
};

/// The most steps that a block must hold if the parts rotate: see WarpgroupScheduler::range().
int max_steps_with_rotation(int steps, int parts) {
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
    project_parts_ = take_parts(arguments, "project_parts", s.min_project_parts, s.project_steps);
    output_parts_ = take_parts(arguments, "emit_parts", s.min_output_parts, s.max_output_parts);
    cached_ = arguments.take("cached", 0, shape.is_portable ? 0 : 2);
    x_panel_ = s.x.reserve(workspace, 2 * s.operand_steps + s.gate_steps,
                           {u_.a.value, u_.a.gate, u_.b.value, u_.b.gate, u_.g_out});
    t_panel_ = s.t.reserve(workspace, s.output_steps, {u_.p_out});
    if (scales_planes()) {
      int pitch = 2 * s.operand_steps * kStepChannels;
      int64_t table_bytes = u_.items * u_.n * pitch * sizeof(float);
      auto table = Address::in_workspace(workspace.reserve(peaks_bytes_ = table_bytes + 16));
      peaks_ = {table, table.after(table_bytes), int(u_.n), pitch, kMinPeaks[shape.terms - 1]};
    }
    u_.x = shape.accessed(u_.x), u_.out = shape.accessed(u_.out);
  }

  Storage storage() const override {
    int gates = shape_.recomputes_gate ? 0 : sizes_.gate_steps * kStepColumns;
    return {shape_.dtype, shape_.terms, shape_.is_scaled() ? DType::f32 : shape_.dtype,
            gates * (stored_gate({}).is_narrow ? 2 : 4), cached_ == 2};
  }

  Step prepare() const override {
    int c = u_.c, h = u_.h, steps = sizes_.operand_steps;
    Pack pack{shape_.dtype, shape_.terms};
    pack.cleared = peaks_.table, pack.cleared_bytes = peaks_bytes_;
    pack.scales_planes = scales_planes();
    pack.norms[Pack::kOfX] = {u_.norm_in, c, u_.x.run, sizes_.x.positions, x_panel_.table};
    pack.norms[Pack::kOfT] = {u_.norm_out,       h, t_run(), sizes_.t.positions, t_panel_.table,
                              shape_.is_scaled()};
    for (int i : {0, 1}) {
      const auto& [value, gate] = i == 0 ? full_operand(u_) : banded_operand(u_);
      Panel panel = x_panel_.part(i * steps, steps);
      pack.packings[2 * i] = {value, Pack::kOfX, h, kNaturalRun, panel, 0, kStepChannels, i};
      pack.packings[2 * i + 1] = {gate,          Pack::kOfX,   h, kNaturalRun, panel,
                                  kStepChannels, kStepChannels};
    }
    int gate_run = u_.hidden_gate ? t_run() : u_.out.run;
    pack.packings[4] = {u_.g_out,     Pack::kOfX, int(u_.gate_width()), gate_run,
                        gate_panel(), 0,          kStepColumns};
    pack.packings[5] = {u_.p_out, Pack::kOfT, c, u_.out.run, t_panel_, 0, kStepColumns};
    return [pack](const Call& call) { pack.enqueue(call); };
  }

  Step project(const Window& window, Planes full, Planes banded, Address gates) const override {
    Step first = project_launch(window, full, banded, gates, false);
    if (!scales_planes() || !(full.term_bytes || banded.term_bytes)) return first;
    return in_order({first, project_launch(window, full, banded, {}, true)});
  }

  Step contract(const Contraction& contraction) const override {
    return shape_.split ? split_contraction(contraction, u_.h, device_, *shape_.split) : Step{};
  }

  Step output(const Window& window, Address t, Address gates) const override {
    Step last = output_launch(window, t, gates);
    if (!scales_planes()) return last;
    return in_order({unscale_rows(peaks_, window, u_.h, t, device_), last});
  }

  /// In microseconds.
  double estimate(bool reads_x_across_its_layout) const {
    auto stage = [&](double memory_bytes, double l2_bytes, double products) {
      return shape_.seconds(device_, memory_bytes, l2_bytes, products);
    };
    const Sizes& s = sizes_;
    Storage kept = storage();
    int64_t x_bytes = u_.c * u_.x.element_bytes, t_bytes = u_.h * dtype_bytes(kept.t);
    int64_t operand_bytes = 2 * u_.h * kept.terms * dtype_bytes(kept.operand);
    int64_t output_read_bytes = t_bytes + (shape_.recomputes_gate ? x_bytes : kept.gate_bytes);
    int x_reads = project_parts_ + (shape_.streams_x ? s.project_steps : 0);
    int t_reads = shape_.streams_t ? s.output_steps : output_parts_;
    int recomputed_steps = shape_.recomputes_gate ? s.gate_steps : 0;
    double seconds =
        stage(x_bytes + operand_bytes + kept.gate_bytes, x_bytes * x_reads,
              kStepColumns * s.project_steps * s.x.positions) +
        stage(operand_bytes + t_bytes, 0, u_.n * u_.h) +
        stage(output_read_bytes + x_bytes, output_read_bytes * t_reads,
              kStepColumns * (s.output_steps * s.t.positions + recomputed_steps * s.x.positions));
    // Each of these is worth a percent or two, and `cached` is offered only where it may pay.
    seconds *= 1 + 0.02 * reads_x_across_its_layout - 0.01 * cached_;
    return kLaunchUs * (1 + shape_.is_portable) + 1e6 * u_.pairs() * seconds;
  }

 private:
  Step project_launch(const Window& window, Planes full, Planes banded, Address gates,
                      bool is_rerun) const {
    bool has_full = full.term_bytes > 0, has_banded = banded.term_bytes > 0;
    ProjectParams fixed{};
    fixed.x = window.crop(u_.x), fixed.mask = window.crop(u_.mask);
    fixed.is_rerun = is_rerun, fixed.peaks = peaks_.from_row(window.first_row);
    fixed.eps = u_.eps;
    int each = sizes_.operand_steps;
    fixed.first_step = has_full ? 0 : has_banded ? each : 2 * each;
    int end = gates.slot != Address::kAbsent ? sizes_.project_steps : has_banded ? 2 * each : each;
    int steps = end - fixed.first_step;
    fixed.panel = x_panel_.part(fixed.first_step, steps);
    fixed.gates = stored_gate(gates);
    // A launch of only some steps takes its share of the parts.
    int parts = std::max<int>(ceil_div(steps, sizes_.max_project_steps),
                              project_parts_ * steps / sizes_.project_steps);
    fixed.partition = Partition::of(window, parts, device_);
    if (cached_ && parts == 1 && !shape_.streams_x) fixed.x.policy = sm90::kEvictFirst;
    if (max_steps_with_rotation(steps, parts) <= sizes_.max_project_steps)
      fixed.partition.rotations = parts;

    // The contraction starts with the first channels, so those are the ones to keep in L2.
    bool is_wide = shape_.is_scaled() && !scales_planes();
    int64_t plane_bytes = window.plane() * dtype_bytes(is_wide ? DType::f32 : shape_.dtype);
    int64_t channel_bytes = 2 * shape_.terms * window.items * plane_bytes;
    int64_t cached = cached_ ? kUsableL2 * device_.l2_bytes / channel_bytes : u_.h;
    fixed.planes = {full.first,
                    banded.first,
                    plane_bytes,
                    {full.term_bytes, banded.term_bytes},
                    int(u_.h),
                    sizes_.operand_steps,
                    int(std::min(cached, u_.h)),
                    is_wide};
    // Blocks that start one by one, as SMs become free, are not placed on SMs in the usual order. A
    // large contraction is then up to 40% slower, so only a small one may launch early.
    fixed.launches_next_early = cached_ == 2 || !has_banded || (scales_planes() && !is_rerun);

    return [=, shape = shape_](const Call& call) {
      ProjectParams p = fixed;
      bind_all(call, p.x, p.mask, p.peaks, p.panel, p.planes.full, p.planes.banded, p.gates.stored);
      // A portable stage reads its weights at once, so it must not overlap the pack.
      shape.project.launch(p, call, !shape.is_portable);
    };
  }

  Step output_launch(const Window& window, Address t, Address gates) const {
    OutputParams fixed{};
    fixed.partition = Partition::of(window, output_parts_, device_);
    fixed.t = window.planes(t, storage().t, u_.h);
    fixed.t.run = t_run();
    fixed.x = window.crop(u_.x), fixed.out = window.crop(u_.out), fixed.dropout = u_.dropout;
    if (u_.residual) {
      fixed.residual = fixed.x;
      fixed.residual.vectors &= fixed.x.run == fixed.out.run;
      fixed.residual.run = fixed.out.run;
    }
    fixed.eps = u_.eps;
    fixed.panel = t_panel_, fixed.gate_panel = gate_panel();
    fixed.gates = stored_gate(gates);
    fixed.hidden_gate = u_.hidden_gate;
    if (cached_) {
      PairTensor& last_x = u_.residual ? fixed.residual : fixed.x;
      fixed.out.policy = sm90::kEvictFirst;
      if (output_parts_ == 1) last_x.policy = fixed.t.policy = sm90::kEvictFirst;
    }
    // Discarding costs time too, so it pays only while all of t is still in L2.
    bool t_fits_l2 = window.items * fixed.t.item < kUsableL2 / 2 * device_.l2_bytes;
    bool is_alone = u_.scope == Scope::output;  // t is the caller's, and the pack comes just before
    fixed.discards_t = cached_ == 2 && t_fits_l2 && output_parts_ == 1 && buffers_t() && !is_alone;
    TensorMapShape map{dtype_bytes(shape_.dtype),
                       {window.plane(), u_.h, window.items, 1},
                       {window.plane(), window.plane() * u_.h},
                       {kTilePairs, shape_.h}};

    return [=, shape = shape_, has_map = buffers_t() && !shape_.is_portable](const Call& call) {
      OutputParams p = fixed;
      bind_all(call, p.t, p.x, p.dropout, p.residual, p.out, p.panel, p.gate_panel, p.gates.stored);
      if (has_map) p.t_map = map.encode(p.t.data);
      shape.output.launch(p, call, !shape.is_portable && !is_alone);
    };
  }

  bool scales_planes() const { return shape_.is_scaled() && u_.scope == Scope::all; }
  bool buffers_t() const { return !shape_.streams_t && !shape_.is_scaled(); }

  /// ldmatrix gives t's channels in their own order.
  int t_run() const { return buffers_t() ? kNaturalRun : 4; }

  /// PyTorch rounds the gate only if it computes in a 16-bit type.
  StoredGate stored_gate(Address stored) const {
    return {stored, sizes_.gate_steps, shape_.terms == 1 && !u_.is_tf32};
  }

  Panel gate_panel() const { return x_panel_.part(2 * sizes_.operand_steps, sizes_.gate_steps); }

  Shape shape_;
  Update u_;
  Device device_;
  Sizes sizes_;
  int project_parts_, output_parts_, cached_;
  Panel x_panel_, t_panel_;
  Peaks peaks_{};
  int64_t peaks_bytes_ = 0;
};

}  // namespace

std::vector<Arguments> ResidentPipeline::own_candidates(const Update& update,
                                                        const Device& device) const {
  Sizes sizes(shape_, update);
  auto to_try = [&](const StageKernel& stage, int fewest, int most) {
    return stage.parts_to_try(full_window(update).tiles(), device, fewest, most);
  };
  // The size of a and b, over that of L2.
  double operands = 2.0 * full_window(update).tiles() * kTilePairs * update.h * shape_.terms *
                    dtype_bytes(shape_.dtype) / device.l2_bytes;
  std::vector<int> levels = shape_.is_portable || update.low_memory || operands > 10
                                ? std::vector{0}
                            : operands > 2             ? std::vector{0, 1}
                            : operands > kUsableL2 / 2 ? std::vector{1, 2}
                                                       : std::vector{2};
  std::vector<Arguments> found;
  for (int project : to_try(shape_.project, sizes.min_project_parts, sizes.project_steps)) {
    for (int output : to_try(shape_.output, sizes.min_output_parts, sizes.max_output_parts)) {
      for (int cached : levels) {
        found.push_back({{"project_parts", project}, {"emit_parts", output}, {"cached", cached}});
      }
    }
  }
  return found;
}

double ResidentPipeline::estimate(const Problem& problem, const Device& device,
                                  const Arguments& given) const {
  Update u = analyse(problem);
  ArgumentReader arguments(given);
  bool transposes = arguments.take("transpose", 0, 1);
  WorkspaceLayout workspace;
  return ResidentStages(shape_, u, device, arguments, workspace)
      .estimate(transposes != u.is_column_major());
}

std::unique_ptr<Stages> ResidentPipeline::stages(const Update& update, const Device& device,
                                                 ArgumentReader& arguments,
                                                 WorkspaceLayout& workspace) const {
  return std::make_unique<ResidentStages>(shape_, update, device, arguments, workspace);
}

}  // namespace cudakern::trimul
