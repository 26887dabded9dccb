// The operations, as Python calls them. `direct` is the hot path: all that it does is paid for on
// every call.
#include "python/operations.h"

#include <cstddef>
#include <type_traits>

#include "python/function.h"
#include "python/outputs.h"
#include "python/reader.h"
#include "python/torch.h"
#include "tilewright/tilewright.h"

namespace tilewright::python {
namespace {

template <class Arguments>
using Operation = void (*)(const Arguments&, const Context&);

Context context_for(Device device, PyObject* backend) {
  const bool on_gpu = device.kind == Device::Kind::kCuda;
  return {.stream = on_gpu ? torch::current_stream(device) : nullptr,
          .backend = read_text(backend, "backend"),
          .threads = on_gpu ? 0 : torch::cpu_threads()};
}

template <class Arguments>
void execute(Operation<Arguments> operation, const Arguments& arguments, Device device,
             PyObject* backend) {
  torch::Workspace workspace;
  Context context = context_for(device, backend);
  // Two words of captures fit inside a std::function, which then allocates nothing.
  context.allocate = [&workspace, device](std::size_t bytes) {
    return workspace.allocate(bytes, device);
  };
  const WithoutGil unlocked;  // Even a launch blocks, when the GPU's queue is full.
  operation(arguments, context);
}

/// Adds the outputs of a direct call to its arguments, and gives what the call will return.
template <class Arguments>
Object make_outputs(const Reader& reader, Arguments& arguments, PyObject* out, bool return_lse) {
  Object result;
  if (out != Py_None) {
    arguments.out = reader.view_of(out, "out");
    result = share(out);
  } else {
    if constexpr (std::is_same_v<Arguments, PagedAttentionArguments>) {
      arguments.out = output_layout(arguments.q, arguments.v_cache);
    } else {
      arguments.out = output_layout(arguments.q, arguments.v);
    }
    result = torch::allocate(arguments.out, reader.input(0));
  }
  if (!return_lse) return result;
  const Object lse =
      torch::allocate(arguments.lse.emplace(lse_layout(arguments.q)), reader.input(0));
  return own(PyTuple_Pack(2, result.get(), lse.get()));
}

Object make_outputs(const Reader& reader, MergeAttentionArguments& arguments, PyObject* /*out*/,
                    bool /*return_lse*/) {
  arguments.out = layout_like(arguments.out_a);
  arguments.lse = layout_like(arguments.lse_a);
  const Object out = torch::allocate(arguments.out, reader.input(0));
  const Object lse = torch::allocate(arguments.lse, reader.input(1));
  return own(PyTuple_Pack(2, out.get(), lse.get()));
}

Object make_outputs(const Reader& /*reader*/, WriteKvCacheArguments& /*arguments*/,
                    PyObject* /*out*/, bool /*return_lse*/) {
  return share(Py_None);
}

template <class Arguments, Operation<Arguments> kOperation>
Object direct(PyObject* inputs, PyObject* out, PyObject* return_lse, PyObject* backend) try {
  if (torch::is_recording()) return share(Py_NotImplemented);
  Reader reader(inputs, torch::is_grad_enabled() ? Tensors::kPlainWithoutGrad : Tensors::kPlain);
  Arguments arguments;
  reader.read(arguments);
  Object result = make_outputs(reader, arguments, out, read_flag(return_lse, "return_lse"));
  execute(kOperation, arguments, reader.device(), backend);
  if constexpr (std::is_same_v<Arguments, WriteKvCacheArguments>) {
    torch::mark_written(own(PyTuple_Pack(2, reader.input(2), reader.input(3))));
  } else if (out != Py_None) {
    torch::mark_written(own(PyTuple_Pack(1, out)));
  }
  return result;
} catch (const Unreadable&) {
  return share(Py_NotImplemented);
}

/// The arguments of a call whose outputs Python has made.
template <class Arguments>
Arguments read_all(Reader& reader, PyObject* out, PyObject* lse) {
  Arguments arguments;
  reader.read(arguments);
  if constexpr (!std::is_same_v<Arguments, WriteKvCacheArguments>) {
    arguments.out = reader.view_of(out, "out");
    if (lse != Py_None) arguments.lse = reader.view_of(lse, "lse");
  }
  return arguments;
}

template <class Arguments, Operation<Arguments> kOperation>
Object run(PyObject* inputs, PyObject* out, PyObject* lse, PyObject* backend) {
  Reader reader(inputs, Tensors::kAny);
  const auto arguments = read_all<Arguments>(reader, out, lse);
  execute(kOperation, arguments, reader.device(), backend);
  return share(Py_None);
}

template <class Arguments>
Object list_operators(PyObject* inputs, PyObject* out, PyObject* lse, PyObject* backend) {
  Reader reader(inputs, Tensors::kAny);
  const auto arguments = read_all<Arguments>(reader, out, lse);
  const Context context = context_for(reader.device(), backend);
  return tuple_of(get_operators(arguments, context), [](const OperatorDescription& found) {
    return record({{"name", text(found.name)},
                   {"backend", text(found.backend)},
                   {"tile_rows", build("i", found.tile_rows)},
                   {"tile_columns", build("i", found.tile_columns)},
                   {"workspace_bytes", own(PyLong_FromSize_t(found.workspace_bytes))}});
  });
}

template <class Arguments, Operation<Arguments> kOperation>
Field bind(const char* name) {
  return {name, record({{"direct", function<direct<Arguments, kOperation>>(name)},
                        {"run", function<run<Arguments, kOperation>>(name)},
                        {"list_operators", function<list_operators<Arguments>>(name)}})};
}

}  // namespace

Object operations() {
  return record({bind<AttentionArguments, attention>("attention"),
                 bind<VarlenAttentionArguments, varlen_attention>("varlen_attention"),
                 bind<PagedAttentionArguments, paged_attention>("paged_attention"),
                 bind<WriteKvCacheArguments, write_kv_cache>("write_kv_cache"),
                 bind<MergeAttentionArguments, merge_attention>("merge_attention")});
}

}  // namespace tilewright::python
