// include/tilewright/tuning.h, for python/tilewright/tune.
#pragma once

#include <vector>

#include "python/object.h"
#include "python/reader.h"
#include "python/torch.h"
#include "tilewright/tuning.h"

namespace tilewright::python {

/// A dict of the functions `install` and `tuning_name`.
Object tuning();

/// `peer` may be None.
SearchOptions read_search_options(PyObject* settings, PyObject* is_right, PyObject* peer);
Object describe_search(const SearchResult& result);

/// The items of a tuple.
std::vector<PyObject*> items_of(PyObject* tuple);

template <class Arguments>
concept Tunable = requires(std::vector<Arguments> copies) { search(copies, SearchOptions{}); };

/// Each copy is a tuple of a call's values, as a Reader takes them, with `out` given.
template <Tunable Arguments>
Object run_search(PyObject* copies, PyObject* settings, PyObject* is_right, PyObject* peer) {
  std::vector<Arguments> arguments;
  torch::Workspace workspace;
  Context context;
  for (PyObject* copy : items_of(copies)) {
    const std::vector<PyObject*> values = items_of(copy);
    Reader reader(values, Tensors::kAny);
    arguments.push_back(reader.read<Arguments>());
    if (reader.written().size() != reader.outputs().size()) throw Unreadable("out");
    context = torch::context_for(reader.device(), reader.backend(), workspace);
  }
  const SearchOptions options = read_search_options(settings, is_right, peer);
  return describe_search([&] {
    const WithoutGil unlocked;
    return search(arguments, options, context);
  }());
}

}  // namespace tilewright::python
