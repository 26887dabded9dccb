// Structs arrive as objects that have an attribute for each field, and leave as dicts.
#include "python/tuning.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/gemm/packed/formats.h"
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

  /// Empty if the attribute names no 4-bit format.
  [[nodiscard]] std::optional<WeightFormat> format(const char* name) const {
    const auto* found = std::ranges::find(kFormatNames, words(name));
    if (found == kFormatNames.end()) return std::nullopt;
    return static_cast<WeightFormat>(found - kFormatNames.begin());
  }

 private:
  Object object_;
};

decltype(TuningEntry::shape) read_shape(const Fields& s) {
  if (s.words("operation").ends_with("gemm")) {
    const std::optional<WeightFormat> format = s.format("b");
    return GemmShape{.m = s.size("m"),
                     .n = s.size("n"),
                     .k = s.size("k"),
                     .groups = s.size("groups"),
                     .a_column_major = s.flag("a_column_major"),
                     .b_column_major = s.flag("b_column_major"),
                     .a = s.dtype("a"),
                     .b = format ? DType::kUInt8 : s.dtype("b"),
                     .out = s.dtype("out"),
                     .block_scales = s.flag("block_scales"),
                     .packed_b = format,
                     .group_size = s.size("group_size")};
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
  std::vector<TuningEntry> read;
  for (PyObject* entry : items_of(entries)) read.push_back(read_entry(Fields(entry)));
  return tuple_of(install_tuning(read), [](const PassedOver& each) {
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

}  // namespace

Object tuning() {
  return record({{"install", function<install>("install")},
                 {"tuning_name", function<name_device>("tuning_name")}});
}

SearchOptions read_search_options(PyObject* settings, PyObject* is_right, PyObject* peer) {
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
  return options;
}

Object describe_search(const SearchResult& result) {
  return record(
      {{"measurements", tuple_of(result.measurements, describe)},
       {"winner", result.winner ? own(PyLong_FromSize_t(*result.winner)) : share(Py_None)},
       {"peer_microseconds", build("d", result.peer_microseconds)}});
}

std::vector<PyObject*> items_of(PyObject* tuple) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  if (count < 0) throw PythonError();
  std::vector<PyObject*> items(count);
  for (Py_ssize_t i = 0; i < count; ++i) items[i] = PyTuple_GetItem(tuple, i);
  return items;
}

}  // namespace tilewright::python
