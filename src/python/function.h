// Makes a Python function of a C++ one.
#pragma once

#include <exception>
#include <new>
#include <string>
#include <utility>

#include "python/object.h"
#include "python/reader.h"
#include "python/torch.h"
#include "tilewright/error.h"

namespace tilewright::python {

/// Sets the Python exception that stands for the C++ one being handled.
inline void translate_exception(PyObject* operation) {
  try {
    throw;
  } catch (const PythonError&) {
    return;
  } catch (const Unreadable& argument) {
    PyErr_Format(PyExc_ValueError, "%s cannot be read as a plain value or a tensor in memory",
                 std::string(argument.name).c_str());
  } catch (const InvalidArgument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const torch::OutOfMemory& error) {
    PyErr_Format(torch::out_of_memory_error(), "no memory for the workspace of %S: %s", operation,
                 error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

template <class... Objects>
Object apply(Object (*function)(Objects...), PyObject* const* arguments, Py_ssize_t count) {
  if (count != sizeof...(Objects)) throw InvalidArgument("wrong number of arguments");
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return function(arguments[kIndex]...);
  }(std::make_integer_sequence<int, sizeof...(Objects)>());
}

inline Object apply(Object (*function)(Values), PyObject* const* arguments, Py_ssize_t count) {
  return function(Values(arguments, count));
}

/// `kFunction` takes Values, or a PyObject* for each positional argument, and returns an Object.
/// Errors speak of it as `name`.
template <auto kFunction>
Object function(const char* name) {
  constexpr auto kEntry = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    try {
      return apply(kFunction, arguments, count).release();
    } catch (...) {
      translate_exception(self);
      return static_cast<PyObject*>(nullptr);
    }
  };
  static PyMethodDef definition{
      .ml_name = name,
      .ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kEntry)),
      .ml_flags = METH_FASTCALL};
  return own(PyCFunction_New(&definition, text(name).get()));
}

}  // namespace tilewright::python
