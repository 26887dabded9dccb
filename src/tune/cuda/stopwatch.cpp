// Each lap becomes a graph, with its events inside, so that no time of the host's is counted. While
// one graph runs, the next is being built, and the GPU stays busy.
#include "tune/stopwatch.h"

#include <cuda_runtime_api.h>

#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "cuda/runtime.h"

namespace tilewright::cuda {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaEvent_t> new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  return {event, cudaEventDestroy};
}

template <class Work>
Owned<cudaGraph_t> capture(cudaStream_t stream, Work work) {
  // Relaxed, as a kernel may be loaded, and a peer may allocate, on its first launch.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  return {graph, cudaGraphDestroy};
}

class StartedLap {
 public:
  StartedLap(const tune::Lap& lap, const Launch& launch, bool flush_instruction_cache)
      : launches_(lap.launches) {
    auto* const stream = static_cast<cudaStream_t>(launch.stream);
    const int launches_a_span = flush_instruction_cache ? 1 : lap.launches;
    spans_.resize(lap.launches / launches_a_span);

    const auto mark = [stream](const Owned<cudaEvent_t>& event) {
      check(cudaEventRecordWithFlags(event.get(), stream, cudaEventRecordExternal),
            "recording an event");
    };
    const Owned<cudaGraph_t> graph = capture(stream, [&] {
      for (const Span& span : spans_) {
        if (flush_instruction_cache) evict_instructions(launch);
        mark(span.start);
        for (int count = 0; count < launches_a_span; ++count) lap.launch();
        mark(span.end);
      }
    });

    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph.get(), 0), "building a graph");
    executable_.reset(executable);
    check(cudaGraphUpload(executable, stream), "uploading a graph");
    check(cudaGraphLaunch(executable, stream), "launching a graph");
  }

  /// The time of one launch. The stream must have finished.
  [[nodiscard]] double microseconds() const {
    double total = 0;
    for (const Span& span : spans_) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, span.start.get(), span.end.get()),
            "reading a time");
      total += milliseconds;
    }
    return 1000 * total / launches_;
  }

 private:
  struct Span {
    Owned<cudaEvent_t> start = new_event(), end = new_event();
  };

  int launches_;
  std::vector<Span> spans_;
  Owned<cudaGraphExec_t> executable_{nullptr, cudaGraphExecDestroy};
};

}  // namespace

tune::Stopwatch stopwatch(const Launch& launch, bool flush_instruction_cache) {
  return [launch, flush_instruction_cache](std::span<const tune::Lap> laps) {
    std::vector<StartedLap> started;
    started.reserve(laps.size());
    for (const tune::Lap& lap : laps) started.emplace_back(lap, launch, flush_instruction_cache);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(launch.stream)), "timing a kernel");

    std::vector<double> times;
    times.reserve(laps.size());
    for (const StartedLap& lap : started) times.push_back(lap.microseconds());
    return times;
  };
}

}  // namespace tilewright::cuda
