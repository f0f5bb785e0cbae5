// Checks, sizes and prices a tensor-core stage: see stage.hpp.
#include "pairwise/stage.hpp"

#include "pairwise/cost.hpp"
#include "sm80/cost.hpp"

namespace cudakern::pairwise {

Partition Partition::of(const Window& window, int parts, const Device& device) {
  int blocks_per_part = std::clamp<int64_t>(device.sm_count / parts, 1, window.tiles());
  return {window.grid(), cutlass::FastDivmod(parts), blocks_per_part, 1};
}

int take_parts(ArgumentReader& arguments, const std::string& name, int fewest, int most) {
  int parts = arguments.take(name, 0, most);
  if (parts && parts < fewest) throw Refusal("needs " + name + " from " + std::to_string(fewest));
  return std::max(parts, fewest);
}

void OperandFormat::check(Precision precision) const {
  Precision own = terms == 2 ? Precision::f32 : is_scaled() ? Precision::f16 : Precision::bf16;
  if (precision != own) {
    throw Refusal("computes to " + precision_name(own) + ", not " + precision_name(precision));
  }
}

void OperandFormat::check(const PairTensor& pairs, bool needs_vectors) const {
  if (std::max(pairs.row, pairs.column) >> 32) {
    throw Refusal("needs rows and columns less than 4 GiB apart");
  }
  if (!needs_vectors) return;
  if (pairs.dtype != dtype && pairs.dtype != DType::f32) {
    throw Refusal("takes " + dtype_name(dtype) + " or float32, not " + dtype_name(pairs.dtype));
  }
  if (!pairs.vectors) throw Refusal("needs contiguous channels, in aligned runs of 16 bytes");
}

void OperandFormat::check_dropout(const PairTensor& dropout, const PairTensor& of) const {
  if (dropout.slot == Address::kAbsent) return;
  check(dropout, true);
  if (dropout.dtype != of.dtype) throw Refusal("needs a dropout mask of the result's dtype");
}

PairTensor OperandFormat::accessed(PairTensor pairs) const {
  pairs.vectors &= pairs.dtype == dtype || pairs.dtype == DType::f32;
  return pairs;
}

double OperandFormat::seconds(const Device& device, double memory_bytes, double l2_bytes,
                              double products) const {
  constexpr double kL2BytesPerSm = 4e10;
  // A portable stage reads its weights again for each 16 pairs, which halves its throughput.
  double flops = is_portable ? 1e6 * sm80::products_per_us(device) : kWgmmaFlopsPerSm;
  double on_chip = std::max(l2_bytes / kL2BytesPerSm, 2 * products / flops) / device.sm_count;
  // The smaller bound counts a little, which favours the variant with the least padding.
  return std::max(memory_bytes / device.bytes_per_second, on_chip) + 0.1 * on_chip;
}

Depth::Depth(const OperandFormat& format, int64_t width, bool is_streamed, int table_parts)
    : positions(round_up(width, kSlabChannels)),
      step_bytes(positions / kSlabChannels * format.terms * kSlabBytes),
      table_bytes(positions * table_parts * kEntryBytes),
      held_table_bytes(is_streamed ? 0 : table_bytes) {}

Panel Depth::reserve(WorkspaceLayout& workspace, int steps,
                     const std::vector<Layer>& layers) const {
  auto part = [&](int64_t bytes) { return Address::in_workspace(workspace.reserve(bytes)); };
  return {part(int64_t{steps} * step_bytes),
          part(steps * kConstantBytes),
          part(table_bytes),
          steps,
          step_bytes,
          held_table_bytes,
          std::any_of(layers.begin(), layers.end(), std::mem_fn(&Layer::is_biased))};
}

std::vector<int> StageKernel::parts_to_try(int64_t tiles, const Device& device, int fewest,
                                           int most) const {
  std::vector<int> found{fewest};
  while (2 * found.back() <= most && tiles * found.back() < device.sm_count * warpgroups) {
    found.push_back(2 * found.back());
  }
  return found;
}

}  // namespace cudakern::pairwise
