// cudakern._C: the Python binding of the core. Addresses and streams are passed as integers.
// Only this folder includes Python's headers, and it knows no op family.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "core/autotune.hpp"
#include "core/context.hpp"
#include "core/driver.hpp"
#include "core/stopwatch.hpp"
#include "python/call_plan.hpp"
#include "python/module_state.hpp"
#include "sm90/cost.hpp"

namespace py = pybind11;
using namespace py::literals;
using namespace cudakern;

namespace {

using Addresses = std::vector<uintptr_t>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

cudaStream_t stream_at(uintptr_t address) { return reinterpret_cast<cudaStream_t>(address); }

/// Reads the integers as pointers without a copy, which -fno-strict-aliasing allows.
void* const* pointers(const Addresses& addresses) {
  return reinterpret_cast<void* const*>(addresses.data());
}

Tensor make_tensor(const std::string& dtype, std::vector<int64_t> shape,
                   std::vector<int64_t> strides, int alignment, bool written) {
  auto negative = [](int64_t value) { return value < 0; };
  if (shape.size() != strides.size() || std::any_of(shape.begin(), shape.end(), negative) ||
      std::any_of(strides.begin(), strides.end(), negative)) {
    throw std::invalid_argument("a tensor needs one size and one stride a mode, none negative");
  }
  DType type = dtype_named(dtype);
  if (alignment < dtype_bytes(type) || (alignment & (alignment - 1))) {
    throw std::invalid_argument("a " + dtype + " tensor cannot have an alignment of " +
                                std::to_string(alignment) + " bytes");
  }
  return {type, std::move(shape), std::move(strides), alignment, written};
}

py::dict device_properties(int ordinal) {
  cudaDeviceProp p;
  check(cudaGetDeviceProperties(&p, ordinal), "cudaGetDeviceProperties");
  int driver;
  check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  return py::dict("memory_bytes"_a = p.totalGlobalMem, "memory_bus_bits"_a = p.memoryBusWidth,
                  "shared_bytes_per_sm"_a = p.sharedMemPerMultiprocessor,
                  "registers_per_sm"_a = p.regsPerMultiprocessor,
                  "registers_per_block"_a = p.regsPerBlock,
                  "threads_per_sm"_a = p.maxThreadsPerMultiProcessor,
                  "threads_per_block"_a = p.maxThreadsPerBlock, "warp_size"_a = p.warpSize,
                  "driver_version"_a = driver);
}

void bind_autotuning(py::module_& module) {
  py::class_<Effort>(module, "Effort")
      .def_readonly("candidates", &Effort::candidates)
      .def_readonly("per_variant", &Effort::per_variant)
      .def_readonly("margin", &Effort::margin)
      .def_readonly("rounds", &Effort::rounds)
      .def_readonly("seconds", &Effort::seconds)
      .def_readonly("calls", &Effort::calls);
  module.attr("EFFORTS") =
      std::map<std::string, Effort>{{"auto", kAutoEffort}, {"full", kFullEffort}};
  module.def("shortlist", &shortlist);
  module.def("launches_per_trial", &launches_per_trial);
  module.def("successive_halving", &successive_halving, "count"_a, "effort"_a, "timer"_a, "clock"_a,
             "limit"_a = kNoLimit);
}

#define FIELD(name) {#name, &sm90::Prices::name}
constexpr std::pair<const char*, double sm90::Prices::*> kPriceFields[] = {
    FIELD(launch),
    FIELD(multiply_ns),
    FIELD(throttle),
    FIELD(operand_row_ns),
    FIELD(solo_stage_ns),
    FIELD(loaded_row_ns),
    FIELD(l2_row_ns),
    FIELD(latency_ns),
    FIELD(tile),
    FIELD(store_ns),
    FIELD(transposed_store_ns),
    FIELD(hidden_store),
    FIELD(reduce),
    FIELD(partial_megabyte),
    FIELD(memory),
    FIELD(step_sharpness),
    FIELD(sharpness)};
#undef FIELD
static_assert(std::size(kPriceFields) * sizeof(double) == sizeof(sm90::Prices),
              "kPriceFields must list every price");

const sm90::Fitted* as_fitted(const std::string& variant) {
  return dynamic_cast<const sm90::Fitted*>(&variant_named(variant).kernel());
}

/// The two halves of the Hopper cost model, for tools/fit_cost.py.
void bind_fitting(py::module_& module) {
  py::class_<sm90::Counts>(module, "Counts");
  module.def("counts",
             [](const std::string& variant, const Problem& problem, const Device& device,
                const Arguments& arguments) -> std::optional<sm90::Counts> {
               const sm90::Fitted* fitted = as_fitted(variant);
               if (!fitted) return std::nullopt;
               return fitted->counts(with_tf32_override(problem), device, arguments);
             });
  module.def("prices", [](const std::string& variant) -> py::object {
    const sm90::Fitted* fitted = as_fitted(variant);
    if (!fitted) return py::none();
    py::dict named;
    for (auto [name, field] : kPriceFields) named[name] = fitted->prices().*field;
    return named;
  });
  module.def("price", [](const std::vector<sm90::Counts>& counts, const py::dict& named) {
    sm90::Prices prices;
    for (auto [name, field] : kPriceFields) prices.*field = named[name].cast<double>();
    std::vector<double> microseconds;
    for (const sm90::Counts& each : counts) microseconds.push_back(sm90::price(each, prices));
    return microseconds;
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_exception<Refusal>(module, "Refusal", PyExc_ValueError);

  py::class_<Tensor>(module, "Tensor")
      .def(py::init(&make_tensor), "dtype"_a, "shape"_a, "strides"_a, "alignment"_a, "written"_a);

  py::class_<Problem>(module, "Problem")
      .def(py::init<std::vector<std::optional<Tensor>>, std::map<std::string, double>>(),
           "tensors"_a, "options"_a);

  py::class_<Device>(module, "Device")
      .def(py::init<std::string, int, int, int, int64_t, int64_t, int>(), "name"_a, "capability"_a,
           "sm_count"_a, "shared_bytes_per_block"_a, "l2_bytes"_a, "bytes_per_second"_a,
           "ordinal"_a)
      .def_readonly("name", &Device::name)
      .def_readonly("capability", &Device::capability)
      .def_readonly("sm_count", &Device::sm_count)
      .def_readonly("shared_bytes_per_block", &Device::shared_bytes_per_block)
      .def_readonly("l2_bytes", &Device::l2_bytes)
      .def_readonly("bytes_per_second", &Device::bytes_per_second);

  py::class_<Variant>(module, "Variant")
      .def_readonly("name", &Variant::name)
      .def_readonly("op", &Variant::op)
      .def_readonly("architecture", &Variant::architecture)
      .def_readonly("dtypes", &Variant::dtypes)
      .def_readonly("tile", &Variant::tile)
      .def_readonly("schedule", &Variant::schedule)
      .def_readonly("stages", &Variant::stages)
      .def_readonly("shared_bytes", &Variant::shared_bytes)
      .def_property_readonly("built", [](const Variant& v) { return v.kernel != nullptr; });

  py::class_<Candidate>(module, "Candidate")
      .def(py::init<std::string, Arguments, double>(), "variant"_a, "arguments"_a, "microseconds"_a)
      .def_readonly("variant", &Candidate::variant)
      .def_readonly("arguments", &Candidate::arguments)
      .def_readonly("microseconds", &Candidate::microseconds);

  py::class_<Plan>(module, "Plan")
      .def(py::init<std::string, Problem, Device, Arguments, Delegate>(), "variant"_a, "problem"_a,
           "device"_a, "arguments"_a, "delegate"_a = nullptr)
      .def_property_readonly("workspace_bytes", &Plan::workspace_bytes)
      .def_property_readonly("output_bytes", &Plan::output_bytes)
      .def(
          "run",
          [](const Plan& plan, const Addresses& tensors, uintptr_t workspace, uintptr_t stream) {
            plan.run(pointers(tensors), tensors.size(), pointer(workspace), stream_at(stream));
          },
          WithoutGil());

  py::class_<Stopwatch>(module, "Stopwatch")
      .def(py::init<Problem, Device, std::vector<const Plan*>, bool>(), "problem"_a, "device"_a,
           "plans"_a, "random_inputs"_a)
      .def_property_readonly("scratch_bytes", &Stopwatch::scratch_bytes)
      .def(
          "load",
          [](Stopwatch& watch, const Addresses& tensors, uintptr_t scratch, uintptr_t stream) {
            std::vector<void*> copy(pointers(tensors), pointers(tensors) + tensors.size());
            watch.load(copy, pointer(scratch), stream_at(stream));
          },
          WithoutGil())
      .def("time", &Stopwatch::time, WithoutGil());

  python::bind_call_plans(module);
  python::bind_module_reader(module);
  bind_autotuning(module);
  bind_fitting(module);

  module.def("build_record", &build_record);
  module.def("variants", &variants);
  module.def("traits", &traits);
  module.def("rank", &rank);
  module.def("estimate", &estimate);
  module.def("refusals", &refusals);
  module.def("query_device", &query_device);
  module.def("device_properties", &device_properties);
  module.def("stream_sm_count", [](int ordinal, uintptr_t stream) {
    return stream_sm_count(ordinal, stream_at(stream));
  });
}
