// Ownership and errors for CPython's limited API, which serves every Python from 3.10 on.
#pragma once

#include <Python.h>

#include <exception>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace tilewright::python {

/// Unwinds to the interpreter, where an exception has already been set.
struct PythonError : std::exception {};

struct DropReference {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

/// An owned reference. A plain PyObject* is a borrowed one.
using Object = std::unique_ptr<PyObject, DropReference>;

/// A function's positional arguments.
using Values = std::span<PyObject* const>;

/// Takes the result of a function that returns a new reference, or null for an error.
inline Object own(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return Object(result);
}

inline Object share(PyObject* object) { return Object(Py_NewRef(object)); }

inline Object import_from(const char* module, const char* name) {
  return own(PyObject_GetAttrString(own(PyImport_ImportModule(module)).get(), name));
}

inline Object call(const Object& function) { return own(PyObject_CallNoArgs(function.get())); }

template <class... Objects>
Object call(const Object& function, Objects*... arguments) {
  return own(PyObject_CallFunctionObjArgs(function.get(), arguments..., nullptr));
}

template <class... Values>
Object build(const char* format, Values... values) {
  return own(Py_BuildValue(format, values...));
}

inline Object text(const std::string& value) { return build("s", value.c_str()); }

using Field = std::pair<const char*, Object>;

inline Object record(std::initializer_list<Field> fields) {
  Object dict = own(PyDict_New());
  for (const auto& [name, value] : fields) {
    if (PyDict_SetItemString(dict.get(), name, value.get()) != 0) throw PythonError();
  }
  return dict;
}

/// `convert` makes an Object of each item.
template <class Items, class Convert>
Object tuple_of(const Items& items, Convert convert) {
  Object tuple = own(PyTuple_New(std::ssize(items)));
  Py_ssize_t index = 0;
  for (const auto& item : items) PyTuple_SetItem(tuple.get(), index++, convert(item).release());
  return tuple;
}

/// Lets other threads run during its life, in which no Python object may be touched.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

}  // namespace tilewright::python
