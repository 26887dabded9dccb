// The operations, as Python calls them. `direct` is the hot path: all that it does is paid for on
// every call.
#include "python/operations.h"

#include <cstddef>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "ops/all.h"
#include "python/function.h"
#include "python/reader.h"
#include "python/torch.h"
#include "python/tuning.h"

namespace tilewright::python {
namespace {

Object outputs_of(const Reader& reader) {
  return tuple_of(reader.outputs(), [](const Object& each) { return share(each.get()); });
}

template <class Arguments>
void execute(const Arguments& arguments, const Reader& reader) {
  torch::Workspace workspace;
  const Context context = torch::context_for(reader.device(), reader.backend(), workspace);
  {
    const WithoutGil unlocked;  // Even a launch blocks, when the GPU's queue is full.
    Op<Arguments>::kCall(arguments, context);
  }
  if (!reader.written().empty()) torch::mark_written(tuple_of(reader.written(), share));
}

template <class Arguments>
Object direct(Values values) try {
  if (torch::is_watching()) return share(Py_NotImplemented);
  Reader reader(values, torch::is_grad_enabled() ? Tensors::kPlainWithoutGrad : Tensors::kPlain);
  const auto arguments = reader.read<Arguments>();
  // Operands must agree with the first. So if autocast would leave that alone, either it would cast
  // none of them or the call fails.
  if (reader.out() == Py_None && size_of(reader.dtype()) > 1 &&
      torch::autocast_type(reader.device()).value_or(reader.dtype()) != reader.dtype()) {
    return share(Py_NotImplemented);
  }
  execute(arguments, reader);
  const std::vector<Object>& outputs = reader.outputs();
  if (outputs.size() > 1) return outputs_of(reader);
  return share(outputs.empty() ? Py_None : outputs.front().get());
} catch (const Unreadable&) {
  return share(Py_NotImplemented);
} catch (...) {
  if (!torch::forgive_failure()) throw;
  return share(Py_NotImplemented);
}

template <class Arguments>
Object run(Values values) {
  Reader reader(values, Tensors::kAny);
  execute(reader.read<Arguments>(), reader);
  return outputs_of(reader);
}

template <class Arguments>
Object output_layouts(Values values) {
  Reader reader(values, Tensors::kDescribed);
  reader.read<Arguments>();
  return outputs_of(reader);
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
                   {"never_run", share(found.never_run ? Py_True : Py_False)},
                   {"workspace_bytes", answer(found.workspace_bytes)}});
  });
}

/// Puts one of the questions of tilewright/operators.h. The target comes before the call's values.
template <class Arguments, auto kQuestion>
Object ask(Values values) {
  if (values.empty()) throw InvalidArgument("wrong number of arguments");
  Reader reader(values.subspan(1), Tensors::kDescribed);
  const Context context{.backend = reader.backend(), .threads = torch::cpu_threads()};
  return answer(kQuestion(reader.read<Arguments>(), context, read_text(values[0], "target_sm")));
}

/// (role, name, kind) for each field.
template <class Arguments>
Object fields() {
  std::vector<Object> found;
  Arguments arguments;
  Op<Arguments>::fields(arguments, [&]<class Role, class Type>(Role, const char* name, const Type&,
                                                               auto...) {
    constexpr bool kIsInput = std::is_same_v<Role, Input>;
    const char* role = kIsInput ? "input" : std::is_same_v<Role, Written> ? "written" : "output";
    found.push_back(build("sss", role, name, kKind<Type>));
  });
  return tuple_of(found, [](const Object& each) { return share(each.get()); });
}

template <class Arguments>
Field bind() {
  const char* name = Op<Arguments>::kName;
  Object search = share(Py_None);
  if constexpr (Tunable<Arguments>) search = function<run_search<Arguments>>(name);
  return {name, record({{"fields", fields<Arguments>()},
                        {"takes_bytes", share(TakesBytes<Arguments> ? Py_True : Py_False)},
                        {"direct", function<direct<Arguments>>(name)},
                        {"run", function<run<Arguments>>(name)},
                        {"output_layouts", function<output_layouts<Arguments>>(name)},
                        {"list_operators", function<ask<Arguments, get_operators>>(name)},
                        {"explain", function<ask<Arguments, explain>>(name)},
                        {"workspace_size", function<ask<Arguments, workspace_size>>(name)},
                        {"search", std::move(search)}})};
}

}  // namespace

Object operations() {
  return []<class... Arguments>(std::variant<Arguments...>* /*list*/) {
    return record({bind<Arguments>()...});
  }(static_cast<AnyArguments*>(nullptr));
}

}  // namespace tilewright::python
