#include "conv/matmul.hpp"

#include <algorithm>
#include <cmath>

#include "conv/cost.hpp"
#include "conv/filter.hpp"
#include "conv/pieces.hpp"
#include "matmul/forms.hpp"

namespace cudakern::conv {
namespace {

/// With the channels last, the whole batch is one matrix.
bool is_matrix(const Image& image) {
  return image.has_aligned_rows() && (image.pixel_stride() > 0 || image.pixels() == 1);
}

/// With the channels first, each item is one.
bool has_aligned_planes(const Image& image) {
  int64_t all = image.batch_stride | image.channel_stride | image.plane();
  return image.plane_stride() == 1 && image.alignment >= 16 && all * image.element_bytes % 16 == 0;
}

template <class Predicate>
bool all_images(const Convolution& c, Predicate holds) {
  return holds(c.in) && holds(c.out) && (!c.has_residual || holds(c.residual));
}

Convolution accept(const Problem& problem) {
  Convolution c = analyse(problem);
  for (int axis = 0; axis < kAxes; ++axis) {
    const Axis& along = c.axes[axis];
    if (along.taps > 1 || along.stride > 1 || along.padding || c.in.size[axis] != c.out.size[axis])
      throw Refusal("needs one tap, with no stride or padding");
  }
  if (c.groups > 1) throw Refusal("takes no groups");
  if (c.dtype > DType::bf16 && !c.allows_tf32) throw Refusal("takes bfloat16, float16 or TF32");
  check_counts(c);
  if (!all_images(c, is_matrix) && !all_images(c, has_aligned_planes))
    throw Refusal("needs evenly spaced, aligned rows of channels, or aligned planes");
  if (c.pass != Pass::weight_grad) {
    const auto& tensors = problem.tensors;
    auto is_present = [](const auto& tensor) { return tensor.has_value(); };
    if (c.wants_moments || std::any_of(&tensors[kMean], &tensors[kOut], is_present))
      throw Refusal("takes no norm");
    if (tensors[kBias] && tensors[kBias]->dtype != c.dtype)
      throw Refusal("needs the bias in the input's dtype");
  }
  if (!is_built("matmul")) throw Refusal("needs a build with the matmul family");
  return c;
}

/// With the channels first, each item gives a weight's gradient in fp32, and this adds them up.
std::optional<FilterSum> sum_of_items(const Convolution& c) {
  if (c.pass != Pass::weight_grad || all_images(c, is_matrix)) return {};
  FilterSum sum = FilterSum::in_taps(c, c.in.batch);
  check_workspace(c, sum.bytes());
  return sum;
}

Tensor transposed(Tensor matrices) {
  int last = matrices.rank() - 1;
  std::swap(matrices.shape[last - 1], matrices.shape[last]);
  std::swap(matrices.strides[last - 1], matrices.strides[last]);
  return matrices;
}

Problem as_matmul(const Convolution& c, const Problem& problem) {
  auto as_matrix = [&](const Image& image, bool is_written = false) {  // (Pixel, Channel)
    return Tensor{c.dtype,
                  {image.pixels(), image.channels},
                  {image.pixel_stride(), image.channel_stride},
                  image.alignment,
                  is_written};
  };
  auto by_pixel = [&](const Image& image, bool is_written = false) {
    if (all_images(c, is_matrix)) return as_matrix(image, is_written);
    return Tensor{c.dtype,  // (Item, Pixel, Channel)
                  {image.batch, image.plane(), image.channels},
                  {image.batch_stride, 1, image.channel_stride},
                  image.alignment,
                  is_written};
  };
  Problem product{{}, {{"tf32", c.allows_tf32}}};
  if (c.pass == Pass::weight_grad) {
    Tensor result = as_matrix(c.filter, true);
    if (auto sum = sum_of_items(c)) {
      result = {DType::f32,
                {c.in.batch, c.out.channels, c.in.channels},
                {sum->split_elements(), sum->pitch(), 1},
                16,
                true};
    }
    product.tensors = {transposed(by_pixel(c.out)), by_pixel(c.in), {}, result};
    return product;
  }
  Tensor filter = as_matrix(c.filter);
  product.options["form"] = int(matmul::Form::linear);
  product.options["activation"] = c.activation.kind;
  product.tensors = {
      by_pixel(c.in), c.is_transposed() ? filter : transposed(filter), problem.tensors[kBias],
      c.has_residual ? by_pixel(c.residual) : std::optional<Tensor>{}, by_pixel(c.out, true)};
  return product;
}

class MatmulKernel : public Composite {
  std::vector<Arguments> candidates(const Problem& problem, const Device&) const override {
    sum_of_items(accept(problem));
    return {Arguments{}};
  }

  double estimate(const Problem& problem, const Device& device, const Arguments&) const override {
    Convolution c = accept(problem);
    std::vector<Candidate> ranked = rank("matmul", as_matmul(c, problem), device);
    auto sum = sum_of_items(c);
    return ranked.empty() ? INFINITY
                          : ranked[0].microseconds + (sum ? copy_us(sum->bytes(), device) : 0);
  }

  Composition compose(const Problem& problem, const Device&, const Arguments& arguments,
                      const Delegate& delegate) const override {
    Convolution c = accept(problem);
    ArgumentReader(arguments).finish();
    Plan plan = delegate("matmul", as_matmul(c, problem));
    auto sum = sum_of_items(c);
    WorkspaceLayout workspace;
    workspace.reserve(plan.workspace_bytes());
    int64_t terms = sum ? workspace.reserve(sum->bytes()) : 0;
    check_workspace(c, workspace.bytes());
    return {{workspace.bytes(), [=](const Call& call) {
               Pointers p = pointers_of(c, call.tensors);
               void* forward[] = {p.in, p.filter, p.affine.bias.data, const_cast<void*>(p.residual),
                                  p.out};
               void* gradient[] = {p.out, p.in, nullptr, sum ? call.workspace + terms : p.filter};
               plan.enqueue({c.pass == Pass::weight_grad ? gradient : forward, call.workspace,
                             call.stream, call.ordinal});
               if (sum) sum->enqueue(call.workspace + terms, p.filter, call);
             }}};
  }
};

}  // namespace

const Kernel& matmul_kernel() {
  static const MatmulKernel kernel;
  return kernel;
}

}  // namespace cudakern::conv
