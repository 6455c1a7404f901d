// The Transformer's forward pass for a search, over a key-value cache that never moves.
//
// Each token has one entry in the cache, with its keys and values for every layer, and a link to
// the token before it. A hypothesis is just its last entry, so choosing a beam copies nothing.
#pragma once

#include "interrupts.h"
#include "matmul.h"
#include "rowwise.h"

// These three have the fields of the classes in models/transformer/_compiled_search.py.
struct Block {
  const float *scale, *shift;
  const Matrix *input, *output, *memory;
};

struct Tower {
  const Matrix* embedding;
  const float *tag, *scale, *shift;  // the tag may be null
  Size layers;
  const Block* blocks;
};

struct Transformer {
  Size dim, ffn, heads;
  const float* sinusoids;
  Tower encoder, decoder;
  const Matrix* projection;
};

// The header of an entry, which (layers, 2, dim) floats follow.
struct alignas(64) Entry {
  Entry* previous;
  Entry* next_owned;  // by the same sentence, or the next free one
  int32_t token, position;

  float* keys(Size layer, Size dim) { return reinterpret_cast<float*>(this + 1) + 2 * layer * dim; }
};

// A token on its way through a tower.
struct Row {
  Entry* own;
  Entry* source;  // the last token of its sentence's source
};

// Attend to `last` and the entries before it, a vector of them at a time, with a running softmax.
// Head sizes that are known at compile time are several times faster; SIZE is 0 for any other.
template <Size SIZE>
void attend_to_entries(const float* query, Entry* last, Size layer, Size heads, Size dim,
                       float* out) {
  const Size size = SIZE ? SIZE : dim / heads;
  const float scale = 1 / std::sqrt(float(size));
  float tops[heads], totals[heads];
  std::fill_n(tops, heads, -INFINITY), std::fill_n(totals, heads, 0.f), std::fill_n(out, dim, 0.f);
  while (last) {
    const float* keys[LANES];
    Size count = 0;
    for (; last && count < LANES; last = last->previous) keys[count++] = last->keys(layer, dim);
    for (Size head = 0, at = 0; head < heads; head++, at += size) {
      Floats products[LANES];
      UNROLL
      for (Size j = 0; j < LANES; j++) {
        products[j] = Floats{};
        if (j >= count) continue;
        across(size, EACH(i, n) {
          products[j] += load(query + at + i, n) * load(keys[j] + at + i, n);
        });
      }
      Floats scores = first(sums(products) * scale, count, -INFINITY);
      float top = std::max(tops[head], maximum(scores)), weights[LANES];
      float fading = totals[head] ? exponential(splat(tops[head] - top))[0] : 0;
      Floats powers = exponential(scores - top);
      store(weights, powers);
      tops[head] = top, totals[head] = totals[head] * fading + sum(powers);
      float gain = last ? 1 : 1 / totals[head];
      constexpr Size GROUP = SIZE ? SIZE / LANES : 1;  // vectors that are summed side by side
      auto mix = EACH(i, n) {
        Floats mixed[GROUP];
        UNROLL
        for (Size v = 0; v < GROUP; v++) mixed[v] = load(out + at + i + v * LANES, n) * fading;
        for (Size j = 0; j < count; j++) {
          const float* values = keys[j] + dim + at + i;
          UNROLL
          for (Size v = 0; v < GROUP; v++) mixed[v] += weights[j] * load(values + v * LANES, n);
        }
        UNROLL
        for (Size v = 0; v < GROUP; v++) store(out + at + i + v * LANES, mixed[v] * gain, n);
      };
      SIZE ? mix(0, LANES) : across(size, mix);
    }
  }
}

// Runs the towers on up to `capacity` rows at once, with `threads` threads.
// After an interrupt it stops within a layer, since a wide beam's step can take seconds.
class Forward {
 public:
  static constexpr Size LOGITS = 512;  // columns at a time, so that they stay in the cache

  static Size floats(const Transformer& model, Size capacity) {
    return capacity * (2 * stride_for(model.dim) + wide_stride(model) +
                       stride_for(widest_input(model) / 2 + 1));
  }

  Forward(const Transformer& model, Size capacity, float* buffer, Size threads,
          Interrupts& interrupts)
      : model(model),
        interrupts(interrupts),
        dim(model.dim),
        threads(threads),
        narrow(stride_for(dim)),
        wide(wide_stride(model)),
        x(buffer),
        normed(x + capacity * narrow),
        projected(normed + capacity * narrow),
        converted(projected + capacity * wide) {}

  // Fill the source tokens' entries with the keys and values that the decoder attends to.
  void encode(const Row* rows, Size count) {
    const Tower& tower = model.encoder;
    embed(tower, rows, count);
    for (const Block* block = tower.blocks; block < tower.blocks + 2 * tower.layers; block += 2) {
      if (interrupts.have_come()) return;
      project(block[0], count);
      keep(rows, count, 0, dim);  // the first layer's place is free until the end
      attend(block[0], rows, count, 0, &Row::source);
      feed_forward(block[1], count);
    }
    norm(tower.scale, tower.shift, count);
    for (Size layer = 0; layer < model.decoder.layers; layer++) {
      linear(*model.decoder.blocks[3 * layer + 1].memory, normed, narrow, count, projected, wide);
      keep(rows, count, layer, 0);
    }
  }

  // Call `take(row, first_class, logits, classes)` for each row, on one run of classes at a time.
  template <class Take>
  void decode(const Row* rows, Size count, Take take) {
    const Tower& tower = model.decoder;
    embed(tower, rows, count);
    for (Size layer = 0; layer < tower.layers; layer++) {
      if (interrupts.have_come()) return;
      const Block* block = tower.blocks + 3 * layer;
      project(block[0], count);
      keep(rows, count, layer, dim);
      attend(block[0], rows, count, layer, &Row::own);
      project(block[1], count);
      attend(block[1], rows, count, layer, &Row::source);
      feed_forward(block[2], count);
    }
    norm(tower.scale, tower.shift, count);
    const Matrix& head = *model.projection;
    Operand hidden = operand_for(head, {normed, narrow}, count, converted, threads);
    for (Size start = 0, stride = stride_for(LOGITS); start < head.height; start += LOGITS) {
      if (interrupts.have_come()) return;
      Size stop = std::min(start + LOGITS, head.height);
      multiply(head, start, stop, hidden, count, projected, stride, Ending::WRITE, threads);
      each(count, [&](Size r) { take(r, start, projected + r * stride, stop - start); });
    }
  }

 private:
  const Transformer& model;
  Interrupts& interrupts;
  const Size dim, threads, narrow, wide;
  float *const x, *const normed, *const projected, *const converted;

  static Size widest_input(const Transformer& model) { return std::max(model.dim, model.ffn); }
  static Size wide_stride(const Transformer& model) {
    return stride_for(std::max({3 * model.dim, model.ffn, LOGITS}));
  }

  template <class Body>
  void each(Size count, Body body) {
    share(count > 16 ? threads : 1, count, [&](Size start, Size stop, Size) {
      for (Size r = start; r < stop; r++) body(r);
    });
  }

  void embed(const Tower& tower, const Row* rows, Size count) {
    const float gain = std::sqrt(float(dim));
    each(count, [&](Size r) {
      const float* position = model.sinusoids + rows[r].own->position * dim;
      float* to = x + r * narrow;
      tower.embedding->read(rows[r].own->token, to);
      for (Size i = 0; i < dim; i++)
        to[i] = (to[i] + (tower.tag ? tower.tag[i] : 0)) * gain + position[i];
    });
  }

  void norm(const float* scale, const float* shift, Size count) {
    each(count, [&](Size r) { normalise(x + r * narrow, scale, shift, normed + r * narrow, dim); });
  }

  void linear(const Matrix& matrix, const float* from, Size stride, Size count, float* to,
              Size to_stride, Ending ending = Ending::WRITE) {
    Operand operand = operand_for(matrix, {from, stride}, count, converted, threads);
    multiply(matrix, 0, matrix.height, operand, count, to, to_stride, ending, threads);
  }

  void project(const Block& block, Size count, Ending ending = Ending::WRITE) {
    norm(block.scale, block.shift, count);
    linear(*block.input, normed, narrow, count, projected, wide, ending);
  }

  void keep(const Row* rows, Size count, Size layer, Size column) {
    each(count, [&](Size r) {
      std::copy_n(projected + r * wide + column, 2 * dim, rows[r].own->keys(layer, dim));
    });
  }

  void attend(const Block& block, const Row* rows, Size count, Size layer, Entry* Row::* last) {
    Size size = dim / model.heads;
    auto one = size == 64   ? attend_to_entries<64>
               : size == 32 ? attend_to_entries<32>
                            : attend_to_entries<0>;
    each(count, [&](Size r) {
      one(projected + r * wide, rows[r].*last, layer, model.heads, dim, normed + r * narrow);
    });
    linear(*block.output, normed, narrow, count, x, narrow, Ending::ADD);
  }

  void feed_forward(const Block& block, Size count) {
    project(block, count, Ending::RELU);
    linear(*block.output, projected, wide, count, x, narrow, Ending::ADD);
  }
};
