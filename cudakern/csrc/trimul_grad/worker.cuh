// A warpgroup that takes tiles of pixels back through a side. See desk.cuh.
//
// With D the side's gradient, m the mask, and the gate's sums g halved, so that its opening is
// s = (1 + tanh g) / 2:
//
//   dvalue = D m s      dg = dvalue * value * (1 - tanh g)      dm = the sum of D s value
//
// A warp writes and reads back only its own 16 pixels of a tile. The warpgroup meets wherever wgmma
// or TMA is about to read what its warps wrote.
#pragma once

#include "core/warpgroups.cuh"
#include "trimul/held_rows.cuh"
#include "trimul_grad/collector.cuh"

namespace cudakern::trimul_grad {

/// `Stored` is the type of x.
template <int kWidth, bool kEmits, class Stored>
class Worker {
  static constexpr int kGroups = kWidth / 32;
  using Rows = HeldRows<Arithmetic<Sm90, bf16, 1>, kWidth, 64>;
  using Access = Vectors<Stored>;
  using Tile = trimul_grad::Tile<kWidth>;
  using Scales = cute::array<float, 2>;

 public:
  CUTLASS_DEVICE Worker(const SideParams& params, Office<kWidth>& office, int warp)
      : p_(params), office_(office), index_(warp / 4), warp_(warp % 4) {}

  CUTLASS_DEVICE void run() const {
    Collector<kWidth, kEmits> collector(office_, index_);
    bool trains = p_.products.data;
    int stride = kWorkers * gridDim.x, tile = index_ * gridDim.x + blockIdx.x, turn = index_;
    request(tile);
    if (tile < p_.grid.tiles) prefetch(place(tile));
    office_.furnish(p_.panels[index_], index_);
    for (; tile < p_.grid.tiles; tile += stride, turn += kWorkers) {
      int phase = turn / kWorkers % 2;
      Fetched fetched = fetch_mask(place(tile));
      Scales x_scales = lay_out_x(place(tile), phase), t_scales;
      float mask = !kEmits && p_.mask.data ? fetched.value(p_.mask) : 1;
      if constexpr (kEmits) lay_out_dy(place(tile));
      if (tile + stride < p_.grid.tiles) prefetch(place(tile + stride));
      office_.landed[index_].wait(phase);
      if constexpr (kEmits) t_scales = lay_out_t();
      publish();

      if (trains && turn > 0) collector.collect(turn - 1);
      office_.await_furniture();
      through_gate(tile, mask);
      publish();
      if (trains && is_leader()) office_.filled[index_].arrive();
      if constexpr (!kEmits) request(tile + stride);
      if (trains) collector.collect(turn);

      if constexpr (kEmits) write_dt(tile, t_scales);
      Sums<kWidth> du = back_to_rows(kEmits ? kGate : kValue, kGate);
      if constexpr (kEmits) {
        if (is_leader()) cute::tma_store_wait<0>();
        request(tile + stride);
      }
      write_dx(tile, du, x_scales);
    }
    if (!trains) return;
    if (tile - int(gridDim.x) < p_.grid.tiles) collector.collect(turn - 1);
    collector.write(p_);
  }

 private:
  CUTLASS_DEVICE Desk<kWidth>& desk() const { return office_.desks[index_]; }
  CUTLASS_DEVICE Place place(int tile) const { return {p_.grid, tile, warp_}; }
  CUTLASS_DEVICE bool is_leader() const { return thread_index() % kWarpgroupThreads == 0; }

  CUTLASS_DEVICE void publish() const {
    cutlass::arch::fence_view_async_shared();
    sync_warpgroups(index_);
  }

  /// Starts a tile of the planes on its way, with zeros for the channels that there are not.
  CUTLASS_DEVICE void request(int tile) const {
    if (tile >= p_.grid.tiles || !is_leader()) return;
    Place at = place(tile);
    Barrier& landed = office_.landed[index_];
    landed.arrive_and_expect_tx(Tile::kBytes);
    cute::SM90_TMA_LOAD_4D::copy(&p_.planes_map, reinterpret_cast<uint64_t*>(&landed),
                                 sm90::kEvictFirst, desk().planes, at.pixel, 0, at.item, 0);
  }

  CUTLASS_DEVICE void prefetch(const Place& at) const {
    prefetch_pixels(p_.x, p_.grid, at);
    prefetch_pixels(kEmits ? p_.dy : p_.earlier, p_.grid, at);
    if (!kEmits && p_.mask.data) prefetch_line(p_.mask.data + mask_offset(at));
  }

  /// Each lane reads the mask of one of its warp's pixels.
  CUTLASS_DEVICE int64_t mask_offset(const Place& at) const {
    return at.offset<uint32_t>(p_.grid, p_.mask, thread_index() % kWarpPixels);
  }

  CUTLASS_DEVICE Fetched fetch_mask(const Place& at) const {
    return kEmits ? Fetched() : Fetched(p_.mask, mask_offset(at));
  }

  CUTLASS_DEVICE Scales lay_out_x(const Place& at, int phase) const {
    Pixels x = p_.x;
    x.dtype = dtype_of<Stored>();  // a constant, so that only one way to read it is compiled
    Rows rows(Lines(x, p_.grid, at), p_.eps);
    if (p_.products.data) office_.drained[index_].wait(phase ^ 1);
    return lay_out(rows, desk().u);
  }

  CUTLASS_DEVICE Scales lay_out_t() const {
    Rows rows(desk().planes, p_.hidden, p_.t_eps, [](int) { return float2{1, 1}; });
    return lay_out(rows, desk().v);
  }

  static CUTLASS_DEVICE Scales lay_out(const Rows& rows, char* tile) {
    OwnPairs own(tile);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWidth / 4; i += 4) own.store(i, rows.pairs() + i);
    return {rows.scale(0), rows.scale(1)};
  }

  /// dy waits where the value's gradient will be.
  CUTLASS_DEVICE void lay_out_dy(const Place& at) const {
    auto copy = [&](auto access) {
      using Access = decltype(access);
      Lines lines(p_.dy, p_.grid, at);
      typename Access::Bits bits[2 * kGroups];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kGroups; ++i) bits[i] = Access::fetch(lines, i % 2, i / 2);
      auto narrow = [](const typename Access::Bits& of) {
        return Access::kRun == 8 ? of[0] : Vectors<bf16>::narrow(Access::widen(of).data());
      };
      OwnPairs own(desk().grads[kValue]);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2 * kGroups; i += 2) {
        uint4 one = narrow(bits[i]), other = narrow(bits[i + 1]);
        uint32_t pairs[] = {one.x, other.x, one.y, other.y, one.z, other.z, one.w, other.w};
        for (int j : {0, 4}) own.store(4 * i + j, pairs + j);
      }
    };
    p_.dy.dtype == DType::bf16 || std::is_same_v<Stored, bf16> ? copy(Vectors<bf16>{})
                                                               : copy(Access{});
  }

  /// Leaves the gradients of the value and the gate on the desk.
  CUTLASS_DEVICE void through_gate(int tile, float mask) const {
    float of_mask[2] = {};
    if (!place(tile).is_inside(p_.grid, thread_index() % kWarpPixels)) mask = 0;
    float masks[] = {__shfl_sync(~0u, mask, neighbour(0)), __shfl_sync(~0u, mask, neighbour(1))};

    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kWidth / kStepColumns; ++step) {
      Sums<kStepColumns> values = biases(kValue, step), gates = biases(kGate, step);
      auto issue = [&] {
        Tile u(desk().u), v(kEmits ? desk().v : desk().u);
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < kWidth / kDepth; ++k) {
          gates.add(u.across(k), Tile(office_.weights[kGate]).across(k, step));
          values.add(v.across(k), Tile(office_.weights[kValue]).across(k, step));
        }
      };
      multiply(issue, Nothing{}, values, gates);

      OwnPairs grads(desk().grads[kValue]);
      const char* planes = desk().planes + transposing_offset();
      CUTLASS_PRAGMA_UNROLL
      for (int first = 0; first < kPairs; first += 4) {
        int pair = step * kPairs + first;
        uint32_t given[4], found[2][4];
        if constexpr (kEmits) {
          grads.load(pair, given);
        } else {
          cute::SM75_U16x8_LDSM_T::copy(
              *reinterpret_cast<const cute::uint128_t*>(planes + pair * 512), given[0], given[1],
              given[2], given[3]);
        }
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 4; ++i) {
          float m = masks[i % 2], of_value[2], of_gate[2];
          float2 upstream = widen_pair<bf16>(given[i]);
          for (int j : {0, 1}) {
            float tanh = gates[2 * (first + i) + j];
            asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
            float opened = (j ? upstream.y : upstream.x) * (0.5f * tanh + 0.5f);
            float product = opened * values[2 * (first + i) + j];
            of_mask[i % 2] += product;
            of_value[j] = opened * m, of_gate[j] = product * (m - tanh * m);
          }
          found[kValue][i] = round_pair<bf16>(of_value[0], of_value[1]);
          found[kGate][i] = round_pair<bf16>(of_gate[0], of_gate[1]);
        }
        for (int half : {kValue, kGate}) grads.store(pair, found[half], half * Tile::kBytes);
      }
    }
    if (!kEmits && p_.mask_grad.data) write_mask_grad(place(tile), of_mask);
  }

  CUTLASS_DEVICE Sums<kStepColumns> biases(Half half, int step) const {
    Sums<kStepColumns> sums;
    const float4* from = office_.biases[half] + step * (kStepColumns / 2) + quad_lane();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2 * kPairs; i += 4) {
      float4 four = from[i];
      sums[i] = four.x, sums[i + 1] = four.y, sums[i + 2] = four.z, sums[i + 3] = four.w;
    }
    return sums;
  }

  /// Only one thread adds to a pixel, so the atomic only spares it a wait.
  CUTLASS_DEVICE void write_mask_grad(const Place& at, const float (&own)[2]) const {
    float sums[] = {sum_over_lanes<4>(own[0]), sum_over_lanes<4>(own[1])};
    int pixel = neighbour(quad_lane() % 2);
    if (quad_lane() >= 2 || !at.is_inside(p_.grid, pixel)) return;
    auto* to =
        reinterpret_cast<float*>(p_.mask_grad.data + at.offset(p_.grid, p_.mask_grad, pixel));
    float sum = quad_lane() ? sums[1] : sums[0];
    if (p_.adds_to_mask_grad) {
      atomicAdd(to, sum);
    } else {
      *to = sum;
    }
  }

  /// The gradient of the normalised rows, through these of the projections.
  CUTLASS_DEVICE Sums<kWidth> back_to_rows(Half first, Half last) const {
    Sums<kWidth> sums;
    auto issue = [&] {
      CUTLASS_PRAGMA_UNROLL
      for (int half = first; half <= last; ++half) {
        Tile grad(desk().grads[half]), weights(office_.weights[half]);
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < kWidth / kDepth; ++k) {
          sums.add(grad.across(k), weights.down(k), half > first || k > 0);
        }
      }
    };
    multiply(issue, Nothing{}, sums);
    return sums;
  }

  /// Calls `take(group, values)` with the gradient of what was normalised, for both pixels. `grad`
  /// is first rounded, which frees registers for whatever `meanwhile` fetches.
  template <class Meanwhile, class Take>
  static CUTLASS_DEVICE void through_norm(const Sums<kWidth>& grad, const char* tile, Scales scales,
                                          int width, Meanwhile meanwhile, Take take) {
    OwnPairs normal(tile);
    uint32_t rounded[kWidth / 4];
    float shifts[2] = {}, slopes[2] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int first = 0; first < kWidth / 4; first += 4) {
      uint32_t pairs[4];
      normal.load(first, pairs);
      CUTLASS_PRAGMA_UNROLL
      for (int i = first; i < first + 4; ++i) {
        float2 at = widen_pair<bf16>(pairs[i % 4]), of = {grad[2 * i], grad[2 * i + 1]};
        shifts[i % 2] += of.x + of.y;
        slopes[i % 2] = fmaf(of.x, at.x, fmaf(of.y, at.y, slopes[i % 2]));
        rounded[i] = round_pair<bf16>(of.x, of.y);
        cute::warpgroup_fence_operand(rounded[i]);
      }
    }
    meanwhile();
    for (int i : {0, 1}) {
      float share = -scales[i] * reciprocal(width);
      shifts[i] = sum_over_lanes<4>(shifts[i]) * share;
      slopes[i] = sum_over_lanes<4>(slopes[i]) * share;
    }
    CUTLASS_PRAGMA_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      uint32_t pairs[8];
      for (int i : {0, 4}) normal.load(8 * group + i, pairs + i);
      Group values[2];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        float2 at = widen_pair<bf16>(pairs[i]), of = widen_pair<bf16>(rounded[8 * group + i]);
        float scale = scales[i % 2], slope = slopes[i % 2], shift = shifts[i % 2];
        values[i % 2][i / 2 * 2] = of.x * scale + (at.x * slope + shift);
        values[i % 2][i / 2 * 2 + 1] = of.y * scale + (at.y * slope + shift);
      }
      take(group, values);
    }
  }

  CUTLASS_DEVICE void write_dt(int tile, Scales scales) const {
    uint32_t line = cute::cast_smem_ptr_to_uint(desk().planes) + transposing_offset();
    auto take = [&](int group, const Group(&values)[2]) {
      uint32_t pairs[8];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 8; ++i) {
        pairs[i] = round_pair<bf16>(values[i % 2][i / 2 * 2], values[i % 2][i / 2 * 2 + 1]);
      }
      for (int i : {0, 4}) Sm90::store_transposed(line + (8 * group + i) * 512, pairs + i);
    };
    through_norm(back_to_rows(kValue, kValue), desk().v, scales, p_.hidden, Nothing{}, take);
    publish();
    if (!is_leader()) return;
    Place at = place(tile);
    cute::SM90_TMA_STORE_4D::copy(&p_.dt_map, desk().planes, at.pixel, 0, at.item, 0);
    cute::tma_store_arrive();
  }

  /// The earlier gradient is fetched as far ahead as the registers allow.
  CUTLASS_DEVICE void write_dx(int tile, const Sums<kWidth>& du, Scales scales) const {
    constexpr int kAhead = cute::min(kEmits ? 2 : Access::kRun / 2, +kGroups);
    typename Access::Bits bits[kGroups][2];
    auto fetch = [&](int first, int count) {
      Lines earlier(p_.earlier, p_.grid, place(tile));
      CUTLASS_PRAGMA_UNROLL
      for (int i = 2 * first; i < 2 * (first + count); ++i) {
        bits[i / 2][i % 2] = Access::fetch(earlier, i % 2, i / 2);
      }
    };
    auto take = [&](int group, Group(&values)[2]) {
      Place at = place(tile);
      Lines out(p_.dx, p_.grid, at);
      for (int second : {0, 1}) {
        Group before = Access::widen(bits[group][second]);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 8; ++i) values[second][i] += before[i];
        Access::store(out, second, group, values[second], at.is_inside(p_.grid, neighbour(second)));
      }
      if (group == 0 && kAhead < kGroups) fetch(kAhead, kGroups - kAhead);
    };
    through_norm(du, desk().u, scales, p_.x.width, [&] { fetch(0, kAhead); }, take);
  }

  const SideParams& p_;
  Office<kWidth>& office_;
  int index_, warp_;
};

}  // namespace cudakern::trimul_grad
