// What Python can call. Each operation takes its inputs in the order of
// python/tilewright/_calls.py, then its outputs, the back end and the thread count. tvm-ffi
// releases the GIL around all of them.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/function.h>

#include <cstdint>
#include <string>

#include "python/reader.h"
#include "tilewright/tilewright.h"

namespace tilewright::python {
namespace {

using Record = ffi::Map<ffi::String, ffi::Any>;

void read(Reader& reader, AttentionArguments& arguments) {
  arguments.q = reader.tensor("q");
  arguments.k = reader.tensor("k");
  arguments.v = reader.tensor("v");
  arguments.mask = reader.optional_tensor("mask");
  arguments.options = reader.attention_options();
  arguments.out = reader.tensor("out");
  arguments.lse = reader.optional_tensor("lse");
}

void read(Reader& reader, VarlenAttentionArguments& arguments) {
  arguments.q = reader.tensor("q");
  arguments.k = reader.tensor("k");
  arguments.v = reader.tensor("v");
  arguments.cu_seqlens_q = reader.tensor("cu_seqlens_q");
  arguments.cu_seqlens_k = reader.tensor("cu_seqlens_k");
  arguments.options = reader.attention_options();
  arguments.out = reader.tensor("out");
  arguments.lse = reader.optional_tensor("lse");
}

void read(Reader& reader, PagedAttentionArguments& arguments) {
  arguments.q = reader.tensor("q");
  arguments.k_cache = reader.tensor("k_cache");
  arguments.v_cache = reader.tensor("v_cache");
  arguments.cu_seqlens_q = reader.tensor("cu_seqlens_q");
  arguments.kv_lens = reader.tensor("kv_lens");
  arguments.block_table = reader.tensor("block_table");
  arguments.q_scale = reader.scale("q_scale");
  arguments.k_scale = reader.scale("k_scale");
  arguments.v_scale = reader.scale("v_scale");
  arguments.out_scale = reader.scale("out_scale");
  arguments.options = reader.attention_options();
  arguments.out = reader.tensor("out");
  arguments.lse = reader.optional_tensor("lse");
}

void read(Reader& reader, WriteKvCacheArguments& arguments) {
  arguments.k = reader.tensor("k");
  arguments.v = reader.tensor("v");
  arguments.k_cache = reader.tensor("k_cache");
  arguments.v_cache = reader.tensor("v_cache");
  arguments.slots = reader.tensor("slots");
  arguments.k_scale = reader.scale("k_scale");
  arguments.v_scale = reader.scale("v_scale");
}

void read(Reader& reader, MergeAttentionArguments& arguments) {
  arguments.out_a = reader.tensor("out_a");
  arguments.lse_a = reader.tensor("lse_a");
  arguments.out_b = reader.tensor("out_b");
  arguments.lse_b = reader.tensor("lse_b");
  arguments.out = reader.tensor("out");
  arguments.lse = reader.tensor("lse");
}

template <class Body>
void with_python_errors(Body body) {
  try {
    body();
  } catch (const InvalidArgument& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const DeviceError& error) {
    throw ffi::Error("RuntimeError", error.what(), "");
  }
}

/// A function that reads an operation's arguments for `action`.
template <class Arguments, class Action>
ffi::Function with_arguments(Action action) {
  return ffi::Function::FromPacked([action](ffi::PackedArgs packed, ffi::Any* result) {
    with_python_errors([&] {
      Reader reader(packed);
      Arguments arguments;
      read(reader, arguments);
      *result = action(arguments, reader.context());
    });
  });
}

template <class Arguments>
ffi::Array<Record> list_operators(const Arguments& arguments, const Context& context) {
  ffi::Array<Record> records;
  for (const OperatorDescription& found : get_operators(arguments, context)) {
    records.push_back({{"name", found.name},
                       {"backend", found.backend},
                       {"tile_rows", found.tile_rows},
                       {"tile_columns", found.tile_columns},
                       {"workspace_bytes", static_cast<std::int64_t>(found.workspace_bytes)}});
  }
  return records;
}

template <class Arguments>
Record bind(void (*operation)(const Arguments&, const Context&)) {
  const auto run = [operation](const Arguments& arguments, const Context& context) {
    operation(arguments, context);
    return nullptr;
  };
  return {{"run", with_arguments<Arguments>(run)},
          {"list_operators", with_arguments<Arguments>(list_operators<Arguments>)}};
}

Record operations() {
  return {{"attention", bind(attention)},
          {"varlen_attention", bind(varlen_attention)},
          {"paged_attention", bind(paged_attention)},
          {"write_kv_cache", bind(write_kv_cache)},
          {"merge_attention", bind(merge_attention)}};
}

Record describe_build() {
  const BuildInfo build = build_info();
  return {{"version", build.version},
          {"compiler", build.compiler},
          {"cuda_version", build.cuda_version},
          {"cuda_architectures", build.cuda_architectures},
          {"cpu_instruction_set", build.cpu_instruction_set}};
}

ffi::Array<Record> describe_devices() {
  ffi::Array<Record> records;
  for (const DeviceInfo& info : devices()) {
    ffi::Array<ffi::String> backends;
    for (const std::string& backend : info.backends) backends.push_back(backend);
    const bool is_cpu = info.device.kind == Device::Kind::kCpu;
    records.push_back(
        {{"device", is_cpu ? std::string("cpu") : "cuda:" + std::to_string(info.device.index)},
         {"name", info.name},
         {"sm", info.sm},
         {"processors", info.processors},
         {"backends", backends}});
  }
  return records;
}

/// The self-test names a device by the index of its GPU, or by -1 for the CPU.
Device device_at(int gpu) { return gpu < 0 ? Device::cpu() : Device::cuda(gpu); }

ffi::Array<ffi::String> list_selftest_forms(int gpu) {
  ffi::Array<ffi::String> names;
  for (const std::string& name : selftest_forms(device_at(gpu))) names.push_back(name);
  return names;
}

ffi::Array<Record> run_selftest(int gpu, const std::string& form) {
  ffi::Array<Record> records;
  with_python_errors([&] {
    for (const SelfTestResult& result : selftest(device_at(gpu), form)) {
      records.push_back({{"stage", result.stage},
                         {"inputs", result.inputs},
                         {"error", result.error},
                         {"limit", result.limit},
                         {"passed", result.passed()}});
    }
  });
  return records;
}

}  // namespace

// NOLINTBEGIN(clang-diagnostic-unused-parameter): the macro leaves one unused.
TVM_FFI_DLL_EXPORT_TYPED_FUNC(operations, operations)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(build_info, describe_build)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(devices, describe_devices)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(selftest_forms, list_selftest_forms)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(selftest, run_selftest)
// NOLINTEND(clang-diagnostic-unused-parameter)

}  // namespace tilewright::python
