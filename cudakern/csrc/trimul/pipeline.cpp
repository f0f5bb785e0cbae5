// Lays out the workspace of a trimul and orders its launches: see pipeline.hpp.
#include "trimul/pipeline.hpp"

#include <algorithm>

namespace cudakern::trimul {
namespace {

constexpr double kMaxPadding = 0.03;
constexpr double kMaxBandRatio = 0.47;          // a band's bytes, over the full operand's
constexpr int kBandStep = 128;                  // a GEMM's tile
constexpr int64_t kMinLateGateBytes = 1 << 24;  // fewer are not worth a launch
constexpr int64_t kMinOverlapBytes = 1 << 26;   // fewer are not worth three launches
constexpr int kOverlapMargin = 15;  // with 1/15 extra planes, the contraction takes four launches

/// Rows that start on a cache line load fastest, but their padding costs time and memory.
int64_t pitch_for(int64_t columns) {
  for (int step : {64, 32}) {
    if (round_up(columns, step) <= columns * (1 + kMaxPadding)) return round_up(columns, step);
  }
  return round_up(columns, kWarpPairs);
}

Window band_window(const Update& u, int64_t first, int64_t size) {
  if (u.incoming) return {u.items, 0, first, u.n, size, pitch_for(size)};
  return {u.items, first, 0, size, u.n, pitch_for(u.n)};
}

/// Each band reads the full operand again, so the bands are as wide as the memory target allows.
int64_t band_size(const Update& u, const Storage& storage) {
  if (!u.low_memory) return u.n;
  int64_t operand = u.h * storage.terms * dtype_bytes(storage.operand);
  int64_t band = operand + u.h * dtype_bytes(storage.t) + storage.gate_bytes;
  int64_t steps = kMaxBandRatio * u.n * operand / band / kBandStep;
  return std::min(u.n, std::max<int64_t>(steps, 1) * kBandStep);
}

/// The padding of t is computed too, so that its rows are stored whole. Outgoing, the padding of K
/// is zero, and that of t's columns comes from whatever follows b's last row.
Contraction contraction(const Update& u, const Window& band, Planes full, Planes banded,
                        Address t) {
  Window all = full_window(u);
  Contraction::Operand of_full{full, all.plane(), all.pitch};
  Contraction::Operand of_banded{banded, band.plane(), band.pitch};
  if (u.incoming) return {of_full, of_banded, false, u.n, band, t};
  return {of_banded, of_full, true, all.pitch, band, t};
}

Problem as_matmul(const Contraction& c, int64_t planes, const Storage& storage) {
  int64_t m = c.window.rows, n = c.window.pitch;
  auto along = [&](const Contraction::Operand& of) { return c.k_major ? of.pitch : 1; };
  auto deep = [&](const Contraction::Operand& of) { return c.k_major ? 1 : of.pitch; };
  DType dtype = storage.operand;
  Tensor left{dtype, {planes, m, c.k}, {c.left.plane, along(c.left), deep(c.left)}, 16, false};
  Tensor right{dtype, {planes, c.k, n}, {c.right.plane, deep(c.right), along(c.right)}, 16, false};
  Tensor t{storage.t, {planes, m, n}, {c.window.plane(), n, 1}, 16, true};
  return {{left, right, std::nullopt, t}, {{"last_use", storage.is_small}}};
}

/// Contracts some of the planes with the matmul family.
Step delegated(const Contraction& c, int64_t first, int64_t count, const Storage& storage,
               const Delegate& delegate, WorkspaceLayout& workspace) {
  Plan plan = delegate("matmul", as_matmul(c, count, storage));
  int64_t offset = workspace.reserve(plan.workspace_bytes());
  auto of = [&](const Contraction::Operand& operand) {
    return operand.planes.first.after(first * operand.plane * dtype_bytes(storage.operand));
  };
  Address left = of(c.left), right = of(c.right);
  Address t = c.t.after(first * c.window.plane() * dtype_bytes(storage.t));
  return [=](const Call& call) {
    void* tensors[] = {left.at(call), right.at(call), nullptr, t.at(call)};
    plan.enqueue({tensors, call.workspace + offset, call.stream, call.ordinal});
  };
}

/// If t is to overwrite the full operand, how many operand planes t starts before it; else 0.
int64_t overlap_lead(const Update& u, const Storage& storage, const Planes& full) {
  bool is_t_wider = storage.t != storage.operand && u.x.element_bytes == 2;
  if (!is_t_wider || u.low_memory || storage.gate_bytes || full.term_bytes < kMinOverlapBytes) {
    return 0;
  }
  return u.items * u.h + ceil_div(u.items * u.h, kOverlapMargin);
}

Launches one_stage(const Update& u, const Stages& made, WorkspaceLayout& workspace) {
  Window all = full_window(u);
  std::vector<Step> steps{made.prepare()};
  if (u.scope == Scope::project) {
    int64_t bytes = all.items * u.h * all.plane() * dtype_bytes(working_dtype(u));
    steps.push_back(made.project(all, {{kStagePlanes}, bytes}, {{kStageA}, bytes}, {}));
  } else {
    int64_t gate_bytes = all.tiles() * kTilePairs * made.storage().gate_bytes;
    Address gates = Address::in_workspace(workspace.reserve(gate_bytes));
    if (gate_bytes) steps.push_back(made.project(all, {}, {}, gates));
    steps.push_back(made.output(all, {kStagePlanes}, gates));
  }
  return {workspace.bytes(), in_order(std::move(steps))};
}

}  // namespace

Window full_window(const Update& u) {
  if (u.scope == Scope::all) return band_window(u, 0, u.n);
  return {u.items, 0, 0, u.rows, u.n, round_up(u.n, kWarpPairs), kWarpPairs};
}

void check_sizes(const Update& u) {
  if (std::max(u.rows, u.n) > 1 << 16) throw Refusal("needs under 2^31 pairs an item");
  full_window(u).check();
}

std::vector<Arguments> Pipeline::candidates(const Problem& problem, const Device& device) const {
  Update u = analyse(problem);
  std::vector<Arguments> found;
  for (Arguments arguments : own_candidates(u, device)) {
    bool natural = is_always_outgoing() ? u.incoming : u.is_column_major() && u.scope == Scope::all;
    arguments["transpose"] = natural;
    found.push_back(arguments);
    // Only the outgoing contraction has its K padded, which may be worth a strided read of x.
    arguments["transpose"] = !natural;
    if (u.incoming != natural && u.n % 64) found.push_back(arguments);
  }
  check_sizes(u);
  return found;
}

Composition Pipeline::compose(const Problem& problem, const Device& device, const Arguments& given,
                              const Delegate& delegate) const {
  ArgumentReader arguments(given);
  Update u = analyse(problem);
  bool transposes = arguments.take("transpose", 0, u.scope == Scope::all);
  if (is_always_outgoing() ? u.incoming : transposes) u = u.transposed();
  check_sizes(u);
  WorkspaceLayout workspace;
  std::unique_ptr<Stages> made = stages(u, device, arguments, workspace);
  arguments.finish();
  if (u.scope != Scope::all) return {one_stage(u, *made, workspace)};

  Storage storage = made->storage();
  int64_t band = band_size(u, storage), element_bytes = dtype_bytes(storage.operand);
  Window all = full_window(u), widest = band_window(u, 0, band);
  auto reserve = [&](int64_t bytes) { return Address::in_workspace(workspace.reserve(bytes)); };
  auto elements = [&](const Window& window) { return window.items * u.h * window.plane(); };
  int64_t overread = round_up((all.pitch - u.n) * all.pitch, kTilePairs);
  Planes full{{}, (elements(all) + overread) * element_bytes};
  Planes banded{{}, elements(widest) * element_bytes};
  int64_t planes = u.items * u.h, lead = overlap_lead(u, storage, full);
  int64_t lead_bytes = lead * all.plane() * element_bytes;
  Address first_byte = reserve(lead_bytes + storage.terms * full.term_bytes);
  full.first = first_byte.after(lead_bytes);
  int64_t banded_bytes = storage.terms * banded.term_bytes;
  bool is_in_out = banded_bytes <= u.spare_bytes * (1 + kMaxPadding);
  banded.first = is_in_out ? Address{kOut} : reserve(banded_bytes);
  Address t = lead ? first_byte : reserve(elements(widest) * dtype_bytes(storage.t));
  int64_t gate_bytes = widest.tiles() * kTilePairs * storage.gate_bytes;
  bool gates_come_late = !u.low_memory && u.x.element_bytes == 2 &&
                         gate_bytes >= kMinLateGateBytes && gate_bytes <= full.term_bytes;
  Address gates = gates_come_late ? full.first : reserve(gate_bytes);

  std::vector<Step> steps;
  if (Step prepare = made->prepare()) steps.push_back(prepare);
  if (band < u.n) steps.push_back(made->project(all, full, {}, {}));
  Step contract;
  for (int64_t first = 0; first < u.n; first += band) {
    Window window = band_window(u, first, std::min(band, u.n - first));
    if (first == 0 || first + band > u.n) {  // bands of one size share a plan
      Contraction product = contraction(u, window, full, banded, t);
      contract = made->contract(product);
      if (!contract) {
        std::vector<Step> launches;
        for (int64_t done = 0, end; done < planes; done = end) {
          end = lead ? std::min(planes, (lead + done) / 2) : planes;
          launches.push_back(delegated(product, done, end - done, storage, delegate, workspace));
        }
        contract = in_order(std::move(launches));
      }
    }
    steps.push_back(made->project(window, band < u.n ? Planes{} : full, banded,
                                  gates_come_late ? Address{} : gates));
    steps.push_back(contract);
    if (gates_come_late) steps.push_back(made->project(window, {}, {}, gates));
    steps.push_back(made->output(window, t, gates));
  }
  return {{workspace.bytes(), u.modes.repeated(in_order(std::move(steps)))},
          is_in_out ? banded_bytes : 0};
}

}  // namespace cudakern::trimul
