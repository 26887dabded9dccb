// The host side of one Hopper attention kernel: what it supports, what it costs, and its launch.
#pragma once

#include "core/operator.h"
#include "ops/attention/hopper/config.h"
#include "ops/attention/hopper/params.h"
#include "ops/attention/problem.h"
#include "ops/attention/schedule/schedule.h"

namespace tilewright::cuda::hopper {

struct Kernel {
  Config config;
  double teraflops;  ///< Sustained on an H100 in long tiles, padding included.
  int shared_bytes;
  void (*for_half)(Params);
  void (*for_bfloat16)(Params);
};

/// Whether TMA can address a tensor's rows.
bool is_aligned(const Strided& tensor, int columns);

/// An empty view, or the reason why the kernel cannot run the problem.
std::string_view refusal(const Config& config, const AttentionProblem& problem,
                         const Target& target);

/// Estimated microseconds.
double cost(const Kernel& kernel, const AttentionProblem& problem, const Target& target);

/// Fills in the tensor maps, and what the loaders need to know about them.
void describe_tensors(const Config& config, Params& params);

Params make_params(const Config& config, const AttentionProblem& problem,
                   const schedule::Schedule& schedule, const Launch& launch);

void add_operator(OperatorList<AttentionProblem>& list, const Kernel& kernel);

// The kernels are spread over several files so that they compile in parallel.
void add_tma_kernels(OperatorList<AttentionProblem>& list);
void add_shaped_tma_kernels(OperatorList<AttentionProblem>& list);
void add_paged_kernels(OperatorList<AttentionProblem>& list);
void add_paged_float8_kernels(OperatorList<AttentionProblem>& list);
void add_e4m3_kernels(OperatorList<AttentionProblem>& list);
void add_wide_kernels(OperatorList<AttentionProblem>& list);

}  // namespace tilewright::cuda::hopper
