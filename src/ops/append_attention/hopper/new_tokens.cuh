// The decode kernel's first step, under append_attention: the norm and RoPE of the pack's queries,
// into shared memory, and of the new keys, into the cache. A thread takes a chunk of one head.
#pragma once

#include <cmath>

#include "cuda/ptx/grid.cuh"
#include "ops/append_attention/hopper/params.h"
#include "ops/append_attention/hopper/shared_pages.cuh"

namespace tilewright::cuda::decode {

template <class Element, int Dim>
class NewTokens {
 public:
  static constexpr bool kAppends = true;

  /// For a whole CTA, with a sync to follow.
  TW_DEVICE NewTokens(const AppendParams& params, const Pack& pack, OtherTokens& others)
      : params_(params), transform_(params.transform), pack_(pack), others_(others) {
    others.clear();
  }

  /// Into L2, which is safe while the previous kernel may still write them.
  TW_DEVICE void prefetch() const {
    const Matrix& norm = lane_index() % 2 == 0 ? transform_.q_norm : transform_.k_norm;
    const int column = lane_index() / 2 * 2 * kChunkSize;
    if (norm.data != nullptr && column < Dim)
      ptx::prefetch(static_cast<Element*>(norm.data) + column);
    if (lane_index() * kChunkSize >= 2 * transform_.pairs) return;
    const Matrix& table = transform_.cos_sin;
    const int row = clamp(params_.positions.at(pack_.token), 0, transform_.table_rows - 1);
    ptx::prefetch(static_cast<std::byte*>(table.data) +
                  (table.offset(0, row, lane_index() * kChunkSize) * size_of(table.dtype)));
  }

  /// For a whole CTA. Returns whether old keys may have changed, too.
  TW_DEVICE bool prepare(const Query& query, Queries<Element, Dim>& queries) const {
    const bool has_others = params_.attention.batch > 1;
    if (has_others) others_.list(params_, pack_, query);
    transform_own(query, queries);
    __syncthreads();
    if (has_others && __syncthreads_or(others_.touch(params_, query)) != 0) [[unlikely]] {
      store_others();
      __syncthreads();
      return true;
    }
    return false;
  }

 private:
  using Vector = Chunk<Element>;
  using Values = float[kChunkSize];
  static constexpr int kChunks = Dim / kChunkSize;

  /// A CTA stores just those new keys that it will read, so it need not wait for any other. Where
  /// several do so, they store the same bits.
  TW_DEVICE void transform_own(const Query& query, Queries<Element, Dim>& queries) const {
    const int first_key = max(query.first_new_key, query.keys.begin);
    const int rows = pack_.heads + max(query.keys.end - first_key, 0);
    for_each_row(rows, [&](int row) {
      const bool is_query = row < pack_.heads;
      const int key = first_key + row - pack_.heads;
      const int split = ((key - query.keys.begin) / kBlockKeys) >> params_.warp_shift;
      const bool is_key =
          !is_query && row < rows && (split & (params_.splits() - 1)) == split_index();
      const int token = is_key ? pack_.token + key - query.position : pack_.token;

      const Slot slot = is_key ? slot_of(params_, pack_, query, key) : kNoSlot;
      const Vector value = *own_chunk(params_.v, pack_.kv_head, token);
      const Vector result =
          transformed(is_query ? own_chunk(params_.q, pack_.first_head + row, token)
                               : own_chunk(params_.k, pack_.kv_head, token),
                      is_query ? transform_.q_norm.data : transform_.k_norm.data, token);
      if (is_query) queries[row][chunk()] = result;
      store(slot, result, value);
    });
  }

  TW_DEVICE void store_others() const {
    const int tokens = params_.attention.q_rows;
    for_each_row(tokens, [&](int row) {
      const int token = min(row, tokens - 1);
      store(others_.slot_of(token),
            transformed(own_chunk(params_.k, pack_.kv_head, token), transform_.k_norm.data, token),
            *own_chunk(params_.v, pack_.kv_head, token));
    });
  }

  static TW_DEVICE int chunk() { return lane_index() % kChunks; }
  static TW_DEVICE const Vector* own_chunk(const Rows& tensor, int head, int token) {
    return static_cast<Vector*>(tensor.data) +
           ((head * tensor.head) + (token * tensor.row) + chunk());
  }

  /// A warp stays whole, so some of its rows may lie past the count.
  template <class Visit>
  TW_DEVICE void for_each_row(int count, Visit visit) const {
    TW_NO_UNROLL for (int first = pack_.warp * 32 / kChunks; first < count;
                      first += static_cast<int>(blockDim.x / kChunks)) {
      visit(first + (lane_index() / kChunks));
    }
  }

  TW_DEVICE void store(Slot slot, const Vector& key, const Vector& value) const {
    if (slot == kNoSlot) return;
    static_cast<Vector*>(params_.attention.k.data)[slot + chunk()] = key;
    static_cast<Vector*>(params_.attention.v.data)[slot + chunk()] = value;
  }

  /// For a whole warp, of which each kChunks lanes share a row.
  TW_DEVICE Vector transformed(const Vector* source, const void* norm, int token) const {
    const bool normalises = norm != nullptr;
    const Vector stored = *source;
    Vector stored_weights{};
    if (normalises) stored_weights = static_cast<const Vector*>(norm)[chunk()];

    // The first half of the chunks that turn pairs with the second half.
    const int half = transform_.pairs / kChunkSize;
    const bool turns = chunk() < 2 * half;
    const bool is_first = chunk() < half;
    Values cos = {}, sin = {};
    if (turns) load_angles(cos, sin, token, is_first ? chunk() : chunk() - half);

    Values values, weights;
    stored.to(values);
    if (transform_.q_norm.data != nullptr || transform_.k_norm.data != nullptr) {
      float squares = 0.0F;
      TW_UNROLL for (const float value : values) squares = fmaf(value, value, squares);
      TW_UNROLL for (int distance = 1; distance < kChunks; distance *= 2) {
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      }
      const float factor = rsqrtf((squares / Dim) + transform_.norm_eps);
      stored_weights.to(weights);
      TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
        if (normalises) values[i] = values[i] * factor * (weights[i] + transform_.norm_offset);
      }
    }
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      const float partner =
          __shfl_sync(kAllLanes, values[i], lane_index() + (is_first ? half : -half));
      if (turns) values[i] = fmaf(is_first ? -partner : partner, sin[i], values[i] * cos[i]);
    }
    return Vector::from(values);
  }

  /// A position outside the table gives NaN.
  TW_DEVICE void load_angles(Values& cos, Values& sin, int token, int index) const {
    const Matrix& table = transform_.cos_sin;
    const int position = params_.positions.at(token);
    const bool exists = position >= 0 && position < transform_.table_rows;
    const auto load = [&]<class Stored>(const Chunk<Stored>* start) {
      const auto* row = start + (exists ? position * params_.table_row : 0);
      const Chunk<Stored> both[2] = {row[index], row[index + (transform_.pairs / kChunkSize)]};
      both[0].to(cos);
      both[1].to(sin);
    };
    table.dtype == DType::kFloat32 ? load(static_cast<const Chunk<float>*>(table.data))
                                   : load(static_cast<const Vector*>(table.data));
    TW_UNROLL for (float& value : cos) value = exists ? value : NAN;
  }

  const AppendParams& params_;
  const HeadTransform& transform_;
  const Pack& pack_;
  OtherTokens& others_;
};

}  // namespace tilewright::cuda::decode
