// Reads all that the forward pass of a tree of known modules depends on, so that one call plan can
// stand for it. In Python this walk would take longer than the plan's launches.
#pragma once

#include "python/call_plan.hpp"

namespace cudakern::python {

/// What cudakern/acceleration/plans.py knows of modules. It goes on adding to `classes`.
struct ModuleReader {
  py::dict classes;     // each known one: the (owner, name, value) of attributes that must hold
  py::tuple functions;  // those that a module may hold as an attribute
  py::dict attributes;  // some names in a module's dictionary, and their Kind
  py::object partial;   // functools's class

  enum Kind { setting, children, tensors, hooks, config };

  /// A tuple of the classes and settings of `root` and its descendants, whose tensors are appended
  /// to `found`. None if one of them is unknown or has a hook. The root has its own `pins`, and
  /// has run its hooks by now. Of its children only those in `names` count, unless that is None.
  py::object read(py::handle root, const py::tuple& pins, py::handle names,
                  const py::list& found) const {
    Walk walk{*this, pins, found, {}};
    walk.key.reserve(64);
    if (!walk.module(root, names, 0)) return py::none();
    py::tuple key(walk.key.size());
    for (size_t i = 0; i < walk.key.size(); ++i) {
      PyTuple_SET_ITEM(key.ptr(), i, Py_NewRef(walk.key[i]));
    }
    return key;
  }

 private:
  /// It runs no Python code, so the references that it borrows stay valid.
  struct Walk {
    static constexpr int kDeepest = 64;  // a module may be its own descendant

    const ModuleReader& known;
    const py::tuple& root_pins;
    const py::list& found;
    std::vector<PyObject*> key;

    bool module(py::handle self, py::handle names, int depth) {
      PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(self.ptr()));
      PyObject* pins = depth ? PyDict_GetItem(known.classes.ptr(), type) : root_pins.ptr();
      if (!pins || depth > kDeepest || !hold(pins)) return false;
      key.push_back(type);
      py::object state = checked(PyObject_GenericGetDict(self.ptr(), nullptr));
      PyObject *name, *value;
      for (Py_ssize_t at = 0; PyDict_Next(state.ptr(), &at, &name, &value);) {
        if (PyDict_Check(value) && PyDict_GET_SIZE(value) == 0) continue;
        if (is_immutable(value)) {
          key.insert(key.end(), {name, value});
          continue;
        }
        PyObject* listed = PyDict_GetItem(known.attributes.ptr(), name);
        Kind kind = listed ? Kind(PyLong_AsLong(listed)) : setting;
        key.push_back(name);
        if (kind == hooks && depth) return false;
        if (kind == children && !members(value, names, depth + 1)) return false;
        if (kind == tensors) gather(value);
        if (kind == config) settings_of(value);
        if (kind == setting && !setting_value(value)) return false;
      }
      key.push_back(Py_Ellipsis);
      return true;
    }

    bool members(PyObject* modules, py::handle names, int depth) {
      PyObject *name, *child;
      for (Py_ssize_t at = 0; PyDict_Next(modules, &at, &name, &child);) {
        if (!names.is_none() && PySet_Contains(names.ptr(), name) != 1) continue;
        key.push_back(name);
        if (child != Py_None && !module(child, Py_None, depth)) return false;
      }
      return true;
    }

    void gather(PyObject* named) {
      PyObject *name, *tensor;
      for (Py_ssize_t at = 0; PyDict_Next(named, &at, &name, &tensor);) {
        key.push_back(name);
        PyList_Append(found.ptr(), tensor);
      }
    }

    void settings_of(PyObject* object) {
      PyObject* state = PyObject_GenericGetDict(object, nullptr);
      if (!state) return PyErr_Clear();
      PyObject *name, *value;
      for (Py_ssize_t at = 0; PyDict_Next(state, &at, &name, &value);) {
        if (is_immutable(value)) key.insert(key.end(), {name, value});
      }
      Py_DECREF(state);
    }

    /// False for a function that may be the user's. Known modules read no other kind of object.
    bool setting_value(PyObject* value) {
      if (PyList_Check(value) || PyTuple_Check(value)) {
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
          PyObject* item = PySequence_Fast_GET_ITEM(value, i);
          if (is_immutable(item)) key.push_back(item);
        }
      }
      if (!PyCallable_Check(value)) return true;
      auto called = py::reinterpret_borrow<py::object>(value);
      if (py::type::handle_of(called).is(known.partial)) called = called.attr("func");
      if (PyType_Check(called.ptr())) return true;  // a constructor's argument, such as a norm
      key.push_back(value);
      return std::any_of(known.functions.begin(), known.functions.end(),
                         [&](py::handle each) { return each.is(called); });
    }

    static bool hold(PyObject* pins) {
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pins); ++i) {
        PyObject* pin = PyTuple_GET_ITEM(pins, i);
        py::object now =
            checked(PyObject_GetAttr(PyTuple_GET_ITEM(pin, 0), PyTuple_GET_ITEM(pin, 1)));
        if (now.ptr() != PyTuple_GET_ITEM(pin, 2)) return false;
      }
      return true;
    }

    static bool is_immutable(PyObject* value) {
      if (!PyTuple_CheckExact(value)) {
        return value == Py_None || PyLong_Check(value) || PyFloat_Check(value) ||
               PyUnicode_Check(value);
      }
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
        if (!is_immutable(PyTuple_GET_ITEM(value, i))) return false;
      }
      return true;
    }
  };
};

inline void bind_module_reader(py::module_& module) {
  py::class_<ModuleReader>(module, "ModuleReader")
      .def(py::init<py::dict, py::tuple, py::dict, py::object>())
      .def("read", &ModuleReader::read);
}

}  // namespace cudakern::python
