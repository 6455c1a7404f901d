// Attention on packed rows, forward and backward, one head of one sentence at a time.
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

constexpr Size CHUNK = 16;  // queries
constexpr Size TILE = 4;    // rows of a small product; every buffer has a multiple of it

// A small fp32 matrix whose rows are padded with zeros to whole vectors.
struct Dense {
  float* data;
  Size width;
  float* operator[](Size row) const { return data + row * width; }
};

template <int VECTORS>
INLINE void tile(Dense out, Size row, Size column, const float* a, Size row_step, Size step,
                 Dense b, Size depth, bool add) {
  Floats total[TILE][VECTORS];
  UNROLL for (int r = 0; r < TILE; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      total[r][v] = add ? load(out[row + r] + column + v * LANES) : Floats{};
    }
  }
  for (Size k = 0; k < depth; k++) {
    UNROLL for (int r = 0; r < TILE; r++) {
      float factor = a[(row + r) * row_step + k * step];
      UNROLL for (int v = 0; v < VECTORS; v++) total[r][v] += factor * load(b[k] + column + v * LANES);
    }
  }
  UNROLL for (int r = 0; r < TILE; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) store(out[row + r] + column + v * LANES, total[r][v]);
  }
}

// out = a @ b, or out += a.T @ b.
template <bool ADDS_TRANSPOSED = false>
void product(Dense out, Dense a, Dense b, Size rows, Size depth, Size columns) {
  Size row_step = ADDS_TRANSPOSED ? 1 : a.width, step = ADDS_TRANSPOSED ? a.width : 1;
  for (Size row = 0; row < rows; row += TILE) {
    Size column = 0;
    for (; LANES == 16 && column + 3 * LANES < columns; column += 4 * LANES) {
      tile<4>(out, row, column, a.data, row_step, step, b, depth, ADDS_TRANSPOSED);
    }
    for (; column + LANES < columns; column += 2 * LANES) {
      tile<2>(out, row, column, a.data, row_step, step, b, depth, ADDS_TRANSPOSED);
    }
    if (column < columns) tile<1>(out, row, column, a.data, row_step, step, b, depth, ADDS_TRANSPOSED);
  }
}

// One head's columns of some packed rows.
template <class T>
struct Head {
  T* data;
  Size stride, size;

  Head from(Size row) const { return {data + row * stride, stride, size}; }

  // The hardware does not foresee reads that are a whole row apart.
  void prefetch(Size rows) const {
    for (Size r = 0; r < std::min(rows, 2 * CHUNK); r++) {
      for (Size i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(data + r * stride + i, 0, 2);
    }
  }

  void read(Dense to, Size rows) const {
    for (Size r = 0; r < rows; r++) {
      across(size, EACH(i, n) { store(to[r] + i, load(data + r * stride + i, n)); });
    }
    std::fill(to[rows], to[round_up(rows, TILE)], 0.f);
  }

  void read_transposed(Dense to, Size rows) const {
    for (Size start = 0; start < rows; start += LANES) {
      across(size, EACH(i, n) {
        Floats block[LANES];
        UNROLL for (Size r = 0; r < LANES; r++) {
          block[r] = start + r < rows ? load(data + (start + r) * stride + i, n) : Floats{};
        }
        transpose(block);
        UNROLL for (Size r = 0; r < LANES; r++) store(to[i + r] + start, block[r]);
      });
    }
  }

  void write(Dense from, Size rows) const {
    for (Size r = 0; r < rows; r++) {
      across(size, EACH(i, n) { store(data + r * stride + i, load(from[r] + i), n); });
    }
  }
};

// Turn the first `visible` scores into probabilities, and the rest of `length` into zeros.
INLINE void softmax(float* row, Size visible, Size length, float scale) {
  Floats most = splat(-INFINITY), total = {};
  for (Size i = 0; i < visible; i += LANES) {
    most = larger(first(load(row + i), visible - i, -INFINITY), most);
  }
  float top = maximum(most);
  for (Size i = 0; i < length; i += LANES) {
    Floats power = first(exponential((load(row + i) - top) * scale), visible - i, 0);
    store(row + i, power), total += power;
  }
  float gain = 1 / sum(total);
  for (Size i = 0; i < length; i += LANES) store(row + i, load(row + i) * gain);
}

// Turn the gradient of the probabilities into that of the scores.
INLINE void softmax_backward(float* grad, const float* p, Size length, float scale) {
  Floats along = {};
  for (Size i = 0; i < length; i += LANES) along += load(p + i) * load(grad + i);
  float mean = sum(along);
  for (Size i = 0; i < length; i += LANES) store(grad + i, load(p + i) * (load(grad + i) - mean) * scale);
}

// `attention_floats` in _geometry.py is the sum of the buffers that this takes.
template <class T>
void one_head(const AttentionCall& call, Size sentence, Size head, float* scratch) {
  Size size = call.head_size, dim = call.heads * size, padded = round_up(size, LANES);
  Size first_query = call.query_starts[sentence], first_key = call.key_starts[sentence];
  Size queries = call.query_starts[sentence + 1] - first_query;
  Size keys = call.key_starts[sentence + 1] - first_key, slots = round_up(keys, LANES);
  auto head_of = [&](const void* rows, Size stride, Size row, Size column = 0) {
    return Head<T>{(T*)rows + column + head * size, stride, size}.from(row);
  };
  auto take = [&](Size rows, Size width) { return Dense{(scratch += rows * width) - rows * width, width}; };
  Head<T> q = head_of(call.queries, call.query_stride, first_query);
  Head<T> mixed = head_of(call.mixed, dim, first_query);
  Head<T> k = head_of(call.keys, call.key_stride, first_key);
  Head<T> v = head_of(call.keys, call.key_stride, first_key, dim);
  bool is_backward = call.queries_grad;
  float scale = 1 / std::sqrt(float(size));
  q.prefetch(queries), k.prefetch(keys), v.prefetch(keys), mixed.prefetch(queries);
  if (is_backward) {
    head_of(call.queries_grad, call.query_stride, first_query).prefetch(queries);
    for (Size at : {Size(0), dim}) head_of(call.keys_grad, call.key_stride, first_key, at).prefetch(keys);
  }

  Dense chunk = take(CHUNK, padded), other = take(CHUNK, padded), p = take(CHUNK, slots);
  Dense k_transposed = take(padded, slots), by_key = take(slots, padded);
  k.read_transposed(k_transposed, keys);
  (is_backward ? k : v).read(by_key, keys);
  Dense scores_grad = {}, v_transposed = {}, k_grad = {}, v_grad = {};
  if (is_backward) {
    scores_grad = take(CHUNK, slots), v_transposed = take(padded, slots);
    k_grad = take(slots, padded), v_grad = take(slots, padded);
    v.read_transposed(v_transposed, keys);
    std::fill(k_grad.data, scratch, 0.f);
  }

  for (Size start = 0; start < queries; start += CHUNK) {
    Size rows = std::min(CHUNK, queries - start), seen = call.causal ? start + rows : keys;
    q.from(start).read(chunk, rows);
    product(p, chunk, k_transposed, rows, size, seen);
    for (Size r = 0; r < rows; r++) softmax(p[r], call.causal ? start + r + 1 : keys, seen, scale);
    if (!is_backward) {
      product(other, p, by_key, rows, seen, size);
      mixed.from(start).write(other, rows);
      continue;
    }
    mixed.from(start).read(other, rows);
    product<true>(v_grad, p, other, seen, rows, size);
    product(scores_grad, other, v_transposed, rows, size, seen);
    for (Size r = 0; r < rows; r++) softmax_backward(scores_grad[r], p[r], seen, scale);
    product<true>(k_grad, scores_grad, chunk, seen, rows, size);
    product(other, scores_grad, by_key, rows, seen, size);
    head_of(call.queries_grad, call.query_stride, first_query + start).write(other, rows);
  }
  if (is_backward) {
    head_of(call.keys_grad, call.key_stride, first_key).write(k_grad, keys);
    head_of(call.keys_grad, call.key_stride, first_key, dim).write(v_grad, keys);
  }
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
