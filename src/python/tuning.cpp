// include/tilewright/tuning.h, for python/tilewright/tune. Structs arrive as objects that have an
// attribute for each field, and leave as dicts.
#include "python/tuning.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "python/function.h"
#include "python/reader.h"
#include "python/torch.h"
#include "tilewright/tuning.h"

namespace tilewright::python {
namespace {

class Fields {
 public:
  explicit Fields(PyObject* object) : object_(share(object)) {}

  [[nodiscard]] Object get(const char* name) const {
    return own(PyObject_GetAttrString(object_.get(), name));
  }
  [[nodiscard]] Fields part(const char* name) const { return Fields(get(name).get()); }
  [[nodiscard]] std::int64_t size(const char* name) const {
    return read_integer(get(name).get(), name);
  }
  [[nodiscard]] int count(const char* name) const { return static_cast<int>(size(name)); }
  [[nodiscard]] bool flag(const char* name) const { return read_flag(get(name).get(), name); }
  [[nodiscard]] std::string words(const char* name) const {
    return std::string(read_text(get(name).get(), name));
  }

  /// The attribute is the type's name in torch.
  [[nodiscard]] DType dtype(const char* name) const {
    const auto found = torch::dtype_of(import_from("torch", words(name).c_str()).get());
    if (!found) throw Unreadable(name);
    return *found;
  }

 private:
  Object object_;
};

/// `convert` is given the Fields of each item of a tuple.
template <class Convert>
auto read_each(PyObject* tuple, Convert convert) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  if (count < 0) throw PythonError();
  std::vector<decltype(convert(Fields(tuple)))> items;
  items.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i)
    items.push_back(convert(Fields(PyTuple_GetItem(tuple, i))));
  return items;
}

decltype(TuningEntry::shape) read_shape(const Fields& s) {
  if (s.words("operation").ends_with("gemm")) {
    return GemmShape{.m = s.size("m"),
                     .n = s.size("n"),
                     .k = s.size("k"),
                     .groups = s.size("groups"),
                     .a_column_major = s.flag("a_column_major"),
                     .b_column_major = s.flag("b_column_major"),
                     .a = s.dtype("a"),
                     .b = s.dtype("b"),
                     .out = s.dtype("out"),
                     .block_scales = s.flag("block_scales")};
  }
  return AttentionShape{.batch = s.size("batch"),
                        .heads = s.size("heads"),
                        .kv_heads = s.size("kv_heads"),
                        .q_len = s.size("q_len"),
                        .kv_len = s.size("kv_len"),
                        .dim = s.size("dim"),
                        .value_dim = s.size("value_dim"),
                        .page_size = s.size("page_size"),
                        .window = s.size("window"),
                        .causal = s.flag("causal"),
                        .dtype = s.dtype("dtype")};
}

TuningEntry read_entry(const Fields& entry) {
  const Fields winner = entry.part("winner");
  const Fields tiling = winner.part("tiling");
  return {.shape = read_shape(entry.part("size")),
          .device = winner.words("device"),
          .operator_name = winner.words("operator"),
          .tiling = Tiling{.rows = tiling.count("rows"),
                           .columns = tiling.count("columns"),
                           .depth = tiling.count("depth"),
                           .band = tiling.count("band"),
                           .splits = tiling.count("splits"),
                           .stages = tiling.count("stages")}};
}

/// Gives (index, reason) for each entry that was passed over.
Object install(PyObject* entries) {
  return tuple_of(install_tuning(read_each(entries, read_entry)), [](const PassedOver& each) {
    return build("nO", static_cast<Py_ssize_t>(each.entry), text(each.reason).get());
  });
}

/// `gpu` is an index, or -1 for the CPU.
Object name_device(PyObject* gpu) {
  const auto index = static_cast<int>(read_integer(gpu, "gpu"));
  return text(tuning_name(index < 0 ? Device::cpu() : Device::cuda(index)));
}

/// Takes the GIL back, inside the life of a WithoutGil.
class WithGil {
 public:
  WithGil() : state_(PyGILState_Ensure()) {}
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

Object describe(const Measurement& each) {
  const Tiling& t = each.tiling;
  return record(
      {{"operator", text(each.operator_name)},
       {"tiling", build("iiiiii", t.rows, t.columns, t.depth, t.band, t.splits, t.stages)},
       {"estimate", build("d", each.estimate)},
       {"rounds", build("i", each.rounds)},
       {"launches", build("i", each.launches)},
       {"microseconds", build("d", each.microseconds)},
       {"default_microseconds", build("d", each.default_microseconds)},
       {"wrong", share(each.wrong ? Py_True : Py_False)}});
}

/// Each copy has `inputs`, as a Reader takes them, and `out`. `peer` and `backend` may be None.
template <class Arguments>
Object run_search(PyObject* copies, PyObject* settings, PyObject* is_right, PyObject* peer,
                  PyObject* backend) {
  Device device;
  const std::vector<Arguments> arguments = read_each(copies, [&](const Fields& copy) {
    const Object inputs = copy.get("inputs");
    Reader reader(inputs.get(), Tensors::kAny);
    Arguments one;
    reader.read(one);
    one.out = reader.output(copy.get("out").get());
    device = reader.device();
    return one;
  });

  const Fields given(settings);
  SearchOptions options{.effort = static_cast<Effort>(given.count("effort")),
                        .most_launches = given.count("iters"),
                        .final_milliseconds = static_cast<double>(given.size("final_ms")),
                        .warm_up = !given.flag("no_warmup"),
                        .flush_instruction_cache = given.flag("icache_flush")};
  options.is_right = [is_right](const std::string& name) {
    const WithGil locked;
    return call(share(is_right), text(name).get()).get() == Py_True;
  };
  if (peer != Py_None) {
    options.peer = [peer](int copy) {
      const WithGil locked;
      call(share(peer), build("i", copy).get());
    };
  }

  torch::Workspace workspace;
  const bool on_gpu = device.kind == Device::Kind::kCuda;
  const Context context{
      .stream = on_gpu ? torch::current_stream(device) : nullptr,
      .allocate = [&](std::size_t bytes) { return workspace.allocate(bytes, device); },
      .backend = read_text(backend, "backend"),
      .threads = torch::cpu_threads()};
  const SearchResult result = [&] {
    const WithoutGil unlocked;
    return search(arguments, options, context);
  }();
  return record(
      {{"measurements", tuple_of(result.measurements, describe)},
       {"winner", result.winner ? own(PyLong_FromSize_t(*result.winner)) : share(Py_None)},
       {"peer_microseconds", build("d", result.peer_microseconds)}});
}

template <class Arguments>
Field bind_search(const char* operation) {
  return {operation, function<run_search<Arguments>>(operation)};
}

}  // namespace

Object tuning() {
  return record({{"install", function<install>("install")},
                 {"tuning_name", function<name_device>("tuning_name")},
                 {"search", record({bind_search<GemmArguments>("gemm"),
                                    bind_search<GroupedGemmArguments>("grouped_gemm"),
                                    bind_search<AttentionArguments>("attention"),
                                    bind_search<PagedAttentionArguments>("paged_attention")})}});
}

}  // namespace tilewright::python
