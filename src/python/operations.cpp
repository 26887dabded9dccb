// The operations, as Python calls them. `direct` is the hot path: all that it does is paid for on
// every call.
#include "python/operations.h"

#include <cstddef>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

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

template <class Arguments>
TensorView layout_of_out(const Arguments& arguments, std::optional<DType> dtype) {
  if constexpr (std::is_same_v<Arguments, GemmArguments>) {
    const auto& a = arguments.a;
    const auto& b = arguments.b;
    const bool b_leads = b.rank == 3 && (a.rank != 3 || a.shape[0] == 1);
    return product_layout(a, b, b_leads ? b : a, dtype);
  } else if constexpr (std::is_same_v<Arguments, GroupedGemmArguments>) {
    return product_layout(arguments.a, arguments.b, arguments.a, dtype);
  } else if constexpr (requires { arguments.x; }) {
    TensorView out = layout_like(arguments.x);
    out.dtype = dtype.value_or(out.dtype);
    return out;
  } else if constexpr (std::is_same_v<Arguments, PagedAttentionArguments>) {
    return output_layout(arguments.q, arguments.v_cache);
  } else {
    return output_layout(arguments.q, arguments.v);
  }
}

/// Adds the outputs of a direct call to its arguments, and gives what the call will return.
template <class Arguments>
Object make_outputs(const Reader& reader, Arguments& arguments, PyObject* out, bool return_lse) {
  const bool is_new = out == Py_None;
  arguments.out = is_new ? layout_of_out(arguments, reader.out_dtype()) : reader.output(out);
  Object result = is_new ? torch::allocate(arguments.out, reader.input(0)) : share(out);
  TensorView* second = nullptr;
  if constexpr (std::is_same_v<Arguments, QuantizeArguments>) {
    second = &(arguments.scale = scale_layout(arguments));
  } else if constexpr (requires { arguments.lse; }) {
    if (return_lse) second = &arguments.lse.emplace(lse_layout(arguments.q));
  }
  if (second == nullptr) return result;
  return own(PyTuple_Pack(2, result.get(), torch::allocate(*second, reader.input(0)).get()));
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
  if (torch::is_watching()) return share(Py_NotImplemented);
  Reader reader(inputs, torch::is_grad_enabled() ? Tensors::kPlainWithoutGrad : Tensors::kPlain);
  Arguments arguments;
  reader.read(arguments);
  // Operands must agree with the first. So if autocast would leave that alone, either it would cast
  // none of them or the call fails.
  const auto lowered = out == Py_None ? torch::autocast_type(reader.device()) : std::nullopt;
  if (lowered && reader.dtype() != lowered && size_of(reader.dtype()) > 1) {
    return share(Py_NotImplemented);
  }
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
} catch (...) {
  if (!torch::forgive_failure()) throw;
  return share(Py_NotImplemented);
}

/// The arguments of a call whose outputs Python has made. The second is an LSE, or scales.
template <class Arguments>
Arguments read_all(Reader& reader, PyObject* out, PyObject* second) {
  Arguments arguments;
  reader.read(arguments);
  if constexpr (requires { arguments.out; }) arguments.out = reader.output(out);
  if constexpr (std::is_same_v<Arguments, QuantizeArguments>) {
    arguments.scale = reader.view_of(second, "scale");
  } else if constexpr (requires { arguments.lse; }) {
    if (second != Py_None) arguments.lse = reader.view_of(second, "lse");
  }
  return arguments;
}

template <class Arguments, Operation<Arguments> kOperation>
Object run(PyObject* inputs, PyObject* out, PyObject* second, PyObject* backend) {
  Reader reader(inputs, Tensors::kAny);
  const auto arguments = read_all<Arguments>(reader, out, second);
  execute(kOperation, arguments, reader.device(), backend);
  return share(Py_None);
}

Object answer(std::size_t bytes) { return own(PyLong_FromSize_t(bytes)); }

Object answer(const std::vector<std::string>& lines) { return tuple_of(lines, text); }

Object answer(const std::vector<OperatorDescription>& operators) {
  return tuple_of(operators, [](const OperatorDescription& found) {
    return record({{"name", text(found.name)},
                   {"backend", text(found.backend)},
                   {"tile_rows", build("i", found.tile_rows)},
                   {"tile_columns", build("i", found.tile_columns)},
                   {"tile_depth", build("i", found.tile_depth)},
                   {"stages", build("i", found.stages)},
                   {"cluster", build("i", found.cluster)},
                   {"band", build("i", found.band)},
                   {"splits", build("i", found.splits)},
                   {"workspace_bytes", answer(found.workspace_bytes)}});
  });
}

/// Puts one of the questions of tilewright/operators.h.
template <class Arguments, auto kQuestion>
Object ask(PyObject* inputs, PyObject* out, PyObject* second, PyObject* backend, PyObject* target) {
  Reader reader(inputs, Tensors::kDescribed);
  const Context context{.backend = read_text(backend, "backend"), .threads = torch::cpu_threads()};
  return answer(
      kQuestion(read_all<Arguments>(reader, out, second), context, read_text(target, "target_sm")));
}

template <class Arguments, Operation<Arguments> kOperation>
Field bind(const char* name) {
  return {name, record({{"direct", function<direct<Arguments, kOperation>>(name)},
                        {"run", function<run<Arguments, kOperation>>(name)},
                        {"list_operators", function<ask<Arguments, get_operators>>(name)},
                        {"explain", function<ask<Arguments, explain>>(name)},
                        {"workspace_size", function<ask<Arguments, workspace_size>>(name)}})};
}

}  // namespace

Object operations() {
  return record({bind<AttentionArguments, attention>("attention"),
                 bind<VarlenAttentionArguments, varlen_attention>("varlen_attention"),
                 bind<PagedAttentionArguments, paged_attention>("paged_attention"),
                 bind<WriteKvCacheArguments, write_kv_cache>("write_kv_cache"),
                 bind<MergeAttentionArguments, merge_attention>("merge_attention"),
                 bind<GemmArguments, gemm>("gemm"),
                 bind<GroupedGemmArguments, grouped_gemm>("grouped_gemm"),
                 bind<MoeArguments, moe>("moe"), bind<QuantizeArguments, quantize>("quantize")});
}

}  // namespace tilewright::python
