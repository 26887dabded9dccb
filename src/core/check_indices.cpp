#include "core/check_indices.h"

#include <cstdint>

#include "core/reject.h"

namespace tilewright {
namespace {

void check_boundaries(const char* name, const Indices& boundaries, int count, const char* tensor,
                      int rows) {
  std::int64_t previous = 0;
  for (int index = 0; index < count; ++index) {
    const std::int64_t boundary = boundaries.at(index);
    if (boundary < 0 || boundary > rows) {
      reject(name, '[', index, "] is ", boundary, ", but must be from 0 to the ", rows, " rows of ",
             tensor);
    }
    if (boundary < previous) {
      reject(name, '[', index, "] is ", boundary, ", but must be at least the ", previous,
             " before it");
    }
    previous = boundary;
  }
}

/// Only pages that some query sees need to exist: engines free those left of a window.
void check_pages(const AttentionProblem& problem, int index) {
  const std::int64_t length = problem.kv_lens.at(index);
  if (length < 0 || length > problem.kv_rows) {
    reject("kv_lens[", index, "] is ", length, ", but must be from 0 to the ", problem.kv_rows,
           " keys that a row of block_table spans");
  }
  const Request request = problem.request(index);
  if (request.q_len == 0 || request.kv_len == 0) return;
  const int first_key = problem.band.keys(request.position(0), request.kv_len).begin;
  const int last_column = (request.kv_len - 1) / problem.page_size;
  for (int column = first_key / problem.page_size; column <= last_column; ++column) {
    if (problem.page(index, column) < 0) {
      reject("block_table[", index, ", ", column, "] is ", problem.block_table.at(index, column),
             ", but must name one of the cache's ", problem.pages, " pages");
    }
  }
}

}  // namespace

void check_indices(const AttentionProblem& problem) {
  if (problem.layout == KvLayout::kDense) return;
  check_boundaries("cu_seqlens_q", problem.cu_seqlens_q, problem.batch + 1, "q", problem.q_rows);
  if (problem.layout == KvLayout::kPacked) {
    check_boundaries("cu_seqlens_k", problem.cu_seqlens_k, problem.batch + 1, "k", problem.kv_rows);
  } else {
    for (int index = 0; index < problem.batch; ++index) check_pages(problem, index);
  }
}

void check_indices(const CacheWriteProblem& problem) {
  const std::int64_t capacity = std::int64_t{problem.pages} * problem.page_size;
  for (int token = 0; token < problem.tokens; ++token) {
    if (const std::int64_t slot = problem.slots.at(token); slot >= capacity) {
      reject("slots[", token, "] is ", slot, ", but must be less than the cache's ", capacity,
             " slots");
    }
  }
}

void check_indices(const GemmProblem& problem) {
  if (problem.grouped)
    check_boundaries("offsets", problem.offsets, problem.batch, "a", problem.rows);
}

}  // namespace tilewright
