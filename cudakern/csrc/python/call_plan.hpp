// An eager call, from its tensors to its launches, in one call from Python.
//
// cudakern/dispatch/launch.py makes a CallPlan the first time that it sees a call, and keeps it in
// a dictionary. run_cached() finds it again, checks the tensors, allocates and launches. Tensors
// are Python objects here, and PyTorch is reached only through the functions that Python hands
// over.
//
// A plan numbers its tensors by slot:
//
//   | none | host scalars | the arguments | extra tensors | each step's outputs |
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <variant>

#include "core/plan.hpp"

namespace cudakern::python {

namespace py = pybind11;

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

/// Unlike pybind11's call, it makes no tuple.
template <class... Objects>
py::object call(const py::object& function, const Objects&... objects) {
  PyObject* arguments[] = {objects.ptr()..., nullptr};
  return checked(PyObject_Vectorcall(function.ptr(), arguments, sizeof...(objects), nullptr));
}

/// What the plans use of PyTorch and of the dispatch package.
struct Hooks {
  py::object compat;            // its `empty_strided` allocates on the current device
  py::object exchange_device;   // makes an ordinal current, and gives the one that was
  py::object restore_device;    // the same, but starts no context
  py::object current_stream;    // of an ordinal
  py::object workspace_stream;  // the one to use in place of cudaStreamPerThread
  py::object before_launch;     // takes a step's `prepared`, its addresses and its results
  py::list listeners;           // unless this is empty, every step calls `before_launch`
};

struct Allocation {
  py::tuple size, strides;
  py::object dtype;
  py::object shape;  // None, or the smaller shape that the tensor is then given
};

struct Launch {
  py::object prepared;
  const Plan* plan;  // kept alive by `prepared`; null if there is nothing to write
  std::vector<std::pair<int, Allocation>> outputs;  // by slot
  std::optional<Allocation> workspace;
  std::vector<std::pair<int, intptr_t>> sources;  // each of the problem's tensors: slot, offset
  std::vector<int> results;
  bool is_counted;  // it calls `before_launch` even with no listeners
};

/// A call of one of PyTorch's functions, such as a cast or a view.
struct Invocation {
  py::object function;
  py::tuple arguments;
  py::dict keywords;
  std::vector<std::pair<int, int>> tensors;  // position among the arguments, and slot
  std::vector<std::pair<py::str, int>> named_tensors;
  std::vector<int> results;
};

struct Step {
  std::variant<Launch, Invocation> work;
  std::vector<int> spent;  // the slots that nothing needs afterwards
};

/// What the guards do not check of a tensor that is present.
struct Placement {
  int slot;
  int first_slot;  // that holds the same object. The guards take each object only once
  uintptr_t misalignment;
  uintptr_t bytes;  // that it spans
  bool is_out;      // its address is that of the tensor that the caller wants written
};

/// A call's tensors and their addresses.
class Slots {
 public:
  static constexpr int kScalars = 1, kFirstArgument = 2;

  Slots(const py::tuple& arguments, size_t count, const py::object& extra) {
    tensors_.reserve(kFirstArgument + count + 8);
    tensors_.assign(kFirstArgument, py::none());
    for (size_t i = 0; i < count; ++i) tensors_.push_back(arguments[i]);
    if (extra.is_none()) return;
    for (py::handle each : extra) tensors_.push_back(py::reinterpret_borrow<py::object>(each));
  }

  const std::vector<py::object>& tensors() const { return tensors_; }
  uintptr_t address(int slot) const { return addresses_[slot]; }

  void read_addresses() {
    if (!addresses_.empty()) return;
    addresses_.reserve(tensors_.capacity());
    for (const py::object& each : tensors_) addresses_.push_back(address_of(each));
  }

  void set_scalars(uintptr_t address) { addresses_[kScalars] = address; }

  void put(int slot, py::object tensor) {
    if (size_t(slot) >= tensors_.size()) {
      tensors_.resize(slot + 1, py::none());
      addresses_.resize(slot + 1);
    }
    addresses_[slot] = address_of(tensor);
    tensors_[slot] = std::move(tensor);
  }

  py::tuple pick(const std::vector<int>& slots) const {
    py::tuple picked(slots.size());
    for (size_t i = 0; i < slots.size(); ++i) picked[i] = tensors_[slots[i]];
    return picked;
  }

  static uintptr_t address_of(const py::object& tensor) {
    static PyObject* name = PyUnicode_InternFromString("data_ptr");
    if (tensor.is_none()) return 0;
    py::object address = checked(PyObject_CallMethodNoArgs(tensor.ptr(), name));
    return reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(address.ptr()));
  }

 private:
  std::vector<py::object> tensors_;
  std::vector<uintptr_t> addresses_;
};

/// Makes a GPU PyTorch's current one for a scope.
class CurrentDevice {
 public:
  CurrentDevice(const Hooks& hooks, const py::object& ordinal)
      : hooks_(hooks), ordinal_(ordinal), previous_(call(hooks.exchange_device, ordinal)) {}

  ~CurrentDevice() {
    if (previous_.is(ordinal_)) return;  // Python has one object for each small integer
    PyObject* result = PyObject_CallOneArg(hooks_.restore_device.ptr(), previous_.ptr());
    if (!result) PyErr_WriteUnraisable(hooks_.restore_device.ptr());
    Py_XDECREF(result);
  }

 private:
  const Hooks& hooks_;
  const py::object& ordinal_;
  py::object previous_;
};

struct CallPlan {
  Hooks hooks;
  py::object ordinal;
  /// Functions that read the global settings on which it depends, and what each gave then.
  std::vector<std::pair<py::object, py::object>> global_state;
  py::object check;  // PyTorch's guards, for the tensors that are present
  std::vector<Placement> placements;
  int out;             // the slot of the tensor that the caller wants written, or 0
  size_t count;        // of the slots that the caller fills
  bool requires_grad;  // some tensor does, and the guards check that
  std::vector<Step> steps;
  std::vector<int> results;
  bool gives_tuple;
  py::object keys;  // for the dictionary's owner

  bool fits(Slots& slots) const {
    for (const auto& [read, value] : global_state) {
      py::object now = call(read);
      if (!now.is(value) && !now.equal(value)) return false;
    }
    std::vector<PyObject*> distinct;
    distinct.reserve(placements.size());
    for (const Placement& each : placements) {
      PyObject* tensor = slots.tensors()[each.slot].ptr();
      if (tensor != slots.tensors()[each.first_slot].ptr()) return false;
      if (each.slot == each.first_slot) distinct.push_back(tensor);
    }
    PyObject* verdict = PyObject_Vectorcall(check.ptr(), distinct.data(), distinct.size(), nullptr);
    if (checked(verdict).ptr() != Py_True) return false;
    slots.read_addresses();
    return std::all_of(placements.begin(), placements.end(), [&](const Placement& each) {
      uintptr_t first = slots.address(each.slot), written = slots.address(out);
      if (first % kAlignment != each.misalignment) return false;
      if (!out) return true;
      if (each.is_out) return first == written;
      return first + each.bytes <= written || written + placements.back().bytes <= first;
    });
  }

  /// Empties `extra`, so that its tensors can be freed after their last use. `allocate_result`, if
  /// it is not None, stands in for `empty_strided` for the first result.
  py::object run(Slots& slots, const py::object& extra, const py::object& scalars,
                 const py::object& allocate_result) const {
    static PyObject* name = PyUnicode_InternFromString("empty_strided");
    py::object allocate = checked(PyObject_GetAttr(hooks.compat.ptr(), name));
    CurrentDevice device(hooks, ordinal);
    slots.read_addresses();
    if (!extra.is_none()) extra.attr("clear")();
    if (!scalars.is_none()) {
      slots.set_scalars(reinterpret_cast<uintptr_t>(py::buffer(scalars).request().ptr));
    }
    for (const Step& step : steps) {
      if (const Launch* next = std::get_if<Launch>(&step.work)) {
        for (const auto& [slot, allocation] : next->outputs) {
          bool is_replaced = slot == results[0] && !allocate_result.is_none();
          slots.put(slot, allocated(is_replaced ? allocate_result : allocate, allocation));
        }
        launch(*next, slots, allocate);
      } else {
        invoke(std::get<Invocation>(step.work), slots);
      }
      for (int slot : step.spent) slots.put(slot, py::none());
    }
    return gives_tuple ? slots.pick(results) : slots.tensors()[results[0]];
  }

 private:
  static constexpr uintptr_t kAlignment = 16;

  static py::object allocated(const py::object& allocate, const Allocation& of) {
    py::object tensor = call(allocate, of.size, of.strides, of.dtype);
    if (!of.shape.is_none()) tensor.attr("resize_")(of.shape);
    return tensor;
  }

  static void invoke(const Invocation& step, Slots& slots) {
    py::tuple arguments(step.arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) arguments[i] = step.arguments[i];
    for (auto [position, slot] : step.tensors) arguments[position] = slots.tensors()[slot];
    py::object keywords = checked(PyDict_Copy(step.keywords.ptr()));
    for (const auto& [name, slot] : step.named_tensors) keywords[name] = slots.tensors()[slot];
    py::object found = checked(PyObject_Call(step.function.ptr(), arguments.ptr(), keywords.ptr()));
    for (size_t i = 0; i < step.results.size(); ++i) {
      bool is_tuple = PyTuple_Check(found.ptr());
      slots.put(step.results[i], is_tuple ? checked(PySequence_GetItem(found.ptr(), i)) : found);
    }
  }

  void launch(const Launch& step, const Slots& slots, const py::object& allocate) const {
    std::vector<void*> addresses(step.sources.size());
    std::transform(step.sources.begin(), step.sources.end(), addresses.begin(), [&](auto source) {
      return reinterpret_cast<void*>(slots.address(source.first) + source.second);
    });
    if (step.is_counted || !hooks.listeners.empty()) {
      py::list numbers;
      for (void* each : addresses) numbers.append(reinterpret_cast<uintptr_t>(each));
      hooks.before_launch(step.prepared, numbers, slots.pick(step.results));
    }
    if (!step.plan) return;

    auto as_stream = [](const py::object& handle) {
      return reinterpret_cast<cudaStream_t>(handle.cast<uintptr_t>());
    };
    cudaStream_t stream = as_stream(call(hooks.current_stream, ordinal));
    py::object workspace = py::none();
    if (step.workspace) {
      if (stream == cudaStreamPerThread) stream = as_stream(hooks.workspace_stream());
      workspace = allocated(allocate, *step.workspace);
    }
    void* memory = reinterpret_cast<void*>(Slots::address_of(workspace));
    py::gil_scoped_release released;
    step.plan->run(addresses.data(), addresses.size(), memory, stream);
  }
};

/// The key under which a call's plans are kept: `name`, the type of each tensor or None, the
/// shapes of the first two tensors, and the other arguments. The guards tell apart the calls that
/// share it. It is None if a tensor is not of one of `types`, or is nested and so has no shape.
inline py::object signature(const py::tuple& types, const py::object& name,
                            const py::tuple& arguments, size_t count, const Slots& slots) {
  static PyObject* shape_name = PyUnicode_InternFromString("shape");
  constexpr size_t kShapes = 2;
  size_t given = slots.tensors().size() - Slots::kFirstArgument, shapes = 0;
  py::tuple key(1 + kShapes + given + arguments.size() - count);
  key[0] = name;
  for (size_t i = 0; i < kShapes; ++i) key[1 + i] = py::none();
  size_t next = 1 + kShapes;
  for (size_t i = 0; i < given; ++i) {
    const py::object& each = slots.tensors()[Slots::kFirstArgument + i];
    py::handle type = py::type::handle_of(each);
    key[next++] = type;
    if (each.is_none()) continue;
    if (std::none_of(types.begin(), types.end(), [&](py::handle x) { return x.is(type); })) {
      return py::none();
    }
    if (shapes == kShapes) continue;
    PyObject* shape = PyObject_GetAttr(each.ptr(), shape_name);
    if (!shape) return PyErr_Clear(), py::none();
    key[1 + shapes++] = py::reinterpret_steal<py::object>(shape);
  }
  for (size_t i = count; i < arguments.size(); ++i) key[next++] = arguments[i];
  return key;
}

/// Runs the plan in `cache` that fits the call, or gives NotImplemented. The first `count`
/// arguments are tensors or None, and `extra` is a list of further tensors, or None. If
/// `is_grad_enabled` and a tensor requires a gradient, it gives the plan and does not run it.
inline py::object run_cached(const py::dict& cache, const py::tuple& types, const py::object& name,
                             const py::tuple& arguments, size_t count, const py::object& extra,
                             const py::object& scalars, const py::object& allocate_result,
                             bool is_grad_enabled) {
  Slots slots(arguments, count, extra);
  py::object key = signature(types, name, arguments, count, slots);
  // A key that cannot be hashed is a miss too. The op's checks then say what is wrong with it.
  PyObject* found = PyDict_GetItemWithError(cache.ptr(), key.ptr());
  if (!found) {
    PyErr_Clear();
  } else {
    auto plans = py::reinterpret_borrow<py::tuple>(found);  // another thread may drop them
    for (py::handle each : plans) {
      const auto& plan = each.cast<const CallPlan&>();
      if (!plan.fits(slots)) continue;
      if (is_grad_enabled && plan.requires_grad) return py::reinterpret_borrow<py::object>(each);
      return plan.run(slots, extra, scalars, allocate_result);
    }
  }
  return py::reinterpret_borrow<py::object>(Py_NotImplemented);
}

inline void bind_call_plans(py::module_& module) {
  using Object = py::object;
  using Numbers = std::vector<int>;
  module.attr("SCALARS_SLOT") = Slots::kScalars;
  module.attr("FIRST_SLOT") = Slots::kFirstArgument;
  py::class_<Hooks>(module, "Hooks")
      .def(py::init<Object, Object, Object, Object, Object, Object, py::list>());
  py::class_<Allocation>(module, "Allocation")
      .def(py::init<py::tuple, py::tuple, Object, Object>());
  py::class_<Placement>(module, "Placement").def(py::init<int, int, uintptr_t, uintptr_t, bool>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<Object, const Plan*, std::vector<std::pair<int, Allocation>>,
                    std::optional<Allocation>, std::vector<std::pair<int, intptr_t>>, Numbers,
                    bool>());
  py::class_<Invocation>(module, "Invocation")
      .def(py::init<Object, py::tuple, py::dict, std::vector<std::pair<int, int>>,
                    std::vector<std::pair<py::str, int>>, Numbers>());
  py::class_<Step>(module, "Step")
      .def(py::init<Launch, Numbers>())
      .def(py::init<Invocation, Numbers>());
  py::class_<CallPlan>(module, "CallPlan", py::dynamic_attr())
      .def(py::init<Hooks, Object, std::vector<std::pair<Object, Object>>, Object,
                    std::vector<Placement>, int, size_t, bool, std::vector<Step>, Numbers, bool,
                    Object>())
      .def_readonly("keys", &CallPlan::keys)
      .def(
          "run",
          [](const CallPlan& plan, const py::tuple& tensors, const Object& scalars,
             const Object& allocate_result) {
            Slots slots(tensors, plan.count, py::none());
            return plan.run(slots, py::none(), scalars, allocate_result);
          },
          py::arg(), py::arg() = py::none(), py::arg() = py::none());
  module.def("signature", [](const py::tuple& types, const Object& name, const py::tuple& arguments,
                             size_t count, const Object& extra) {
    return signature(types, name, arguments, count, Slots(arguments, count, extra));
  });
  module.def("run_cached", &run_cached);
}

}  // namespace cudakern::python
