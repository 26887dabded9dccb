// The declaration of each operation in AnyArguments, which is the list that generic code walks.
#pragma once

// IWYU pragma: begin_exports
#include "ops/append_attention/op.h"
#include "ops/attention/op.h"
#include "ops/gemm/op.h"
#include "ops/index_top_k/op.h"
#include "ops/kv_cache/op.h"
#include "ops/merge/op.h"
#include "ops/moe/op.h"
#include "ops/quantize/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"
#include "ops/route/op.h"
#include "ops/sparse_attention/op.h"
#include "ops/sparse_cache/op.h"
#include "tilewright/operators.h"
// IWYU pragma: end_exports
