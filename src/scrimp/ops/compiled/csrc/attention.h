// Attention on packed rows, forward and backward, one head of one sentence at a time.
//
// Scores are held as (keys, queries), with a query in each lane, so that a softmax needs no
// sum across lanes.
#pragma once

#include "simd.h"

// The fields of `AttentionCall` in _fused.py. Keys and values lie side by side in each row.
struct AttentionCall {
  Size sentences, heads, head_size, causal, element_size;
  const int64_t *query_starts, *key_starts;  // each sentence's first row, and then the end
  Size query_stride, key_stride;
  const void *queries, *keys;
  void* mixed;                     // the result or, in the backward pass, its gradient
  void *queries_grad, *keys_grad;  // null in the forward pass
  float* scratch;
  Size scratch_floats;  // for each thread
};

namespace attention {

constexpr Size TILE = 4;  // rows of a small product; every buffer has a multiple of it

// A small fp32 matrix whose rows are padded with zeros to whole vectors.
struct Dense {
  float* data;
  Size width;
  float* operator[](Size row) const { return data + row * width; }
};

enum Form { PLAIN, ADDED, TRANSPOSED };  // out = a @ b, out += a @ b, and out = a.T @ b

template <Form FORM, int VECTORS>
INLINE void tile(Dense out, Size row, Size column, Dense a, Dense b, Size depth) {
  Floats total[TILE][VECTORS] = {};
  for (Size k = 0; k < depth; k++) {
    UNROLL
    for (int r = 0; r < TILE; r++) {
      float factor = FORM == TRANSPOSED ? a[k][row + r] : a[row + r][k];
      UNROLL
      for (int v = 0; v < VECTORS; v++) total[r][v] += factor * load(b[k] + column + v * LANES);
    }
  }
  UNROLL
  for (int r = 0; r < TILE; r++) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      float* to = out[row + r] + column + v * LANES;
      store(to, FORM == ADDED ? total[r][v] + load(to) : total[r][v]);
    }
  }
}

template <Form FORM>
void product(Dense out, Dense a, Dense b, Size rows, Size depth) {
  for (Size row = 0; row < rows; row += TILE) {
    Size column = 0;
    for (; column + LANES < b.width; column += 2 * LANES)
      tile<FORM, 2>(out, row, column, a, b, depth);
    if (column < b.width) tile<FORM, 1>(out, row, column, a, b, depth);
  }
}

// One head's columns of some packed rows.
template <class T>
struct Head {
  T* data;
  Size stride, size;

  Head from(Size row) const { return {data + row * stride, stride, size}; }

  void read(Dense to, Size rows) const {
    for (Size r = 0; r < round_up(rows, TILE); r++) {
      across(size, EACH(i, n) {
        store(to[r] + i, r < rows ? load(data + r * stride + i, n) : Floats{});
      });
    }
  }

  // Read at most a vector's worth of rows as columns.
  void read_transposed(Dense to, Size rows) const {
    across(size, EACH(i, n) {
      Floats block[LANES];
      UNROLL
      for (Size r = 0; r < LANES; r++)
        block[r] = r < rows ? load(data + r * stride + i, n) : Floats{};
      transpose(block);
      UNROLL
      for (Size r = 0; r < LANES; r++) store(to[i + r], block[r]);
    });
  }

  void write(Dense from, Size rows) const {
    for (Size r = 0; r < rows; r++) {
      across(size, EACH(i, n) { store(data + r * stride + i, load(from[r] + i), n); });
    }
  }
};

// Turn scores into probabilities. The query in lane i sees the keys up to `last_key` + i.
INLINE void softmax(Dense p, Size keys, Size last_key, float scale) {
  Floats most = splat(-INFINITY), total = {};
  for (Size j = 0; j < keys; j++) {
    Floats score = lane_numbers() >= int32_t(j - last_key) ? load(p[j]) : splat(-INFINITY);
    store(p[j], score), most = larger(score, most);
  }
  for (Size j = 0; j < keys; j++) {
    Floats power = exponential((load(p[j]) - most) * scale);
    store(p[j], power), total += power;
  }
  Floats gain = 1 / total;
  for (Size j = 0; j < keys; j++) store(p[j], load(p[j]) * gain);
}

// Turn the gradient of the probabilities into that of the scores.
INLINE void softmax_backward(Dense grad, Dense p, Size keys, float scale) {
  Floats mean = {};
  for (Size j = 0; j < keys; j++) mean += load(p[j]) * load(grad[j]);
  for (Size j = 0; j < keys; j++) store(grad[j], load(p[j]) * (load(grad[j]) - mean) * scale);
}

// `attention_floats` in _geometry.py is the sum of the buffers that this takes.
template <class T>
void one_head(const AttentionCall& call, Size sentence, Size head, float* scratch) {
  Size size = call.head_size, dim = call.heads * size, padded = round_up(size, LANES);
  Size first_query = call.query_starts[sentence], first_key = call.key_starts[sentence];
  Size queries = call.query_starts[sentence + 1] - first_query;
  Size keys = call.key_starts[sentence + 1] - first_key, slots = round_up(keys, TILE);
  auto of_queries = [&](const void* rows, Size stride) {
    return Head<T>{(T*)rows + head * size, stride, size}.from(first_query);
  };
  auto of_keys = [&](const void* rows, Size column) {
    return Head<T>{(T*)rows + column + head * size, call.key_stride, size}.from(first_key);
  };
  auto take = [&](Size rows, Size width) {
    scratch += rows * width;
    return Dense{scratch - rows * width, width};
  };
  Head<T> q = of_queries(call.queries, call.query_stride), mixed = of_queries(call.mixed, dim);
  bool is_backward = call.queries_grad;
  float scale = 1 / std::sqrt(float(size));

  Dense by_query = take(LANES, padded), transposed = take(padded, LANES), p = take(slots, LANES);
  Dense k = take(slots, padded), v = take(slots, padded), scores_grad = {}, k_grad = {},
        v_grad = {};
  of_keys(call.keys, 0).read(k, keys), of_keys(call.keys, dim).read(v, keys);
  if (is_backward) {
    scores_grad = take(slots, LANES), k_grad = take(slots, padded), v_grad = take(slots, padded);
    std::fill(k_grad.data, scratch, 0.f);
  }

  for (Size start = 0; start < queries; start += LANES) {
    Size rows = std::min(LANES, queries - start), seen = call.causal ? start + rows : keys;
    q.from(start).read_transposed(transposed, rows);
    product<PLAIN>(p, k, transposed, seen, size);
    softmax(p, seen, call.causal ? start : keys, scale);
    if (!is_backward) {
      product<TRANSPOSED>(by_query, p, v, rows, seen);
      mixed.from(start).write(by_query, rows);
      continue;
    }
    mixed.from(start).read(by_query, rows), mixed.from(start).read_transposed(transposed, rows);
    product<ADDED>(v_grad, p, by_query, seen, rows);
    product<PLAIN>(scores_grad, v, transposed, seen, size);
    softmax_backward(scores_grad, p, seen, scale);
    q.from(start).read(by_query, rows);
    product<ADDED>(k_grad, scores_grad, by_query, seen, rows);
    product<TRANSPOSED>(by_query, scores_grad, k, rows, seen);
    of_queries(call.queries_grad, call.query_stride).from(start).write(by_query, rows);
  }
  if (is_backward)
    of_keys(call.keys_grad, 0).write(k_grad, keys),
        of_keys(call.keys_grad, dim).write(v_grad, keys);
}

}  // namespace attention

// The backward pass recomputes the probabilities, so the forward pass saves nothing.
EXPORT void attend(Size threads, const AttentionCall* call) {
  with_type(call->element_size, [=]<class T>(T*) {
    share(threads, call->sentences * call->heads, [=](Size start, Size stop, Size thread) {
      // With fewer tasks than threads, there is scratch memory only for each task.
      float* scratch = call->scratch + std::min(thread, start) * call->scratch_floats;
      for (Size task = start; task < stop; task++) {
        attention::one_head<T>(*call, task / call->heads, task % call->heads, scratch);
      }
    });
  });
}
