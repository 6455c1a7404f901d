// The Transformer's forward pass for a search, over a key-value cache that never moves.
//
// Each token has one entry in the cache, with its keys and values for every layer, and a link to
// the token before it. A hypothesis is just its last entry, so choosing a beam copies nothing.
#pragma once

#include <span>

#include "activations.h"
#include "interrupts.h"
#include "matmul.h"

// These have the fields of the classes in models/transformer/_compiled_model.py. A part that a
// model lacks is null, or has no height.
struct Norm {
  const float *scale, *shift;
};

// The outputs of `inputs`, and then those of `memory`, go side by side.
struct Block {
  Norm norm;
  Matrix inputs[3], memory[2], output;
};

struct Tower {
  Matrix embedding;
  const float *tag, *positions, *padding_position;
  const float* distances;  // T5's bias, (heads, 2 × reach + 1), by the query's place less the key's
  Size padding, reach, heads, layers;
  float embedding_scale, query_scale;
  Norm embedding_norm, final_norm;
  const Block* blocks;
};

struct Transformer {
  Size dim, width;             // the width is that of all the heads together
  Size widest_in, widest_out;  // of any block's products
  Activation activation;
  Size is_pre_norm;
  float epsilon, output_scale;
  Tower encoder, decoder;
  Matrix head;
};

// The header of an entry, which (layers, 2, width) floats follow.
struct alignas(64) Entry {
  Entry* previous;  // or the next free one
  int32_t token, position;
  int32_t holders;  // the later entries and the hypotheses that lead back to it

  float* keys(Size layer, Size dim) { return reinterpret_cast<float*>(this + 1) + 2 * layer * dim; }
};

// A token on its way through a tower.
struct Row {
  Entry* own;
  Entry* source;  // the last token of its sentence's source
};

// How one query scores its keys.
struct Scoring {
  Size heads;
  float scale;
  const float* distances;  // as in `Tower`, or null
  Size reach, position;

  // The bias of `count` keys, whose positions go down from `key`.
  Floats bias(Size head, Size key, Size count) const {
    const float* row = distances + head * (2 * reach + 1) + reach;
    float found[LANES] = {};
    for (Size j = 0; j < count; j++) found[j] = row[std::clamp(position - key + j, -reach, reach)];
    return load(found);
  }
};

// Attend to `last` and the entries before it, a vector of them at a time, with a running softmax.
// Head sizes that are known at compile time are several times faster; SIZE is 0 for any other.
template <Size SIZE>
void attend_to_entries(const float* query, Entry* last, Size layer, const Scoring& scoring,
                       Size dim, float* out) {
  const Size heads = scoring.heads;
  const Size size = SIZE ? SIZE : dim / heads;
  float tops[heads], totals[heads];
  std::fill_n(tops, heads, -INFINITY), std::fill_n(totals, heads, 0.f), std::fill_n(out, dim, 0.f);
  while (last) {
    const float* keys[LANES];
    const Size newest = last->position;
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
      Floats scores = sums(products) * scoring.scale;
      if (scoring.distances) scores += scoring.bias(head, newest, count);
      scores = first(scores, count, -INFINITY);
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
    const Size converted = stride_for(model.widest_in / 2 + 1);
    return capacity * (2 * narrow_stride(model) + wide_stride(model) + converted);
  }

  Forward(const Transformer& model, Size capacity, float* buffer, Size threads,
          Interrupts& interrupts)
      : model(model),
        interrupts(interrupts),
        dim(model.dim),
        width(model.width),
        threads(threads),
        narrow(narrow_stride(model)),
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
      keep(rows, count, 0, width);  // the first layer's place is free until the end
      attend(tower, rows, count, 0, &Row::source, tower.distances);
      finish(block[0], normed, narrow, count);
      feed_forward(block[1], count);
    }
    const float* hidden = norm(tower.final_norm, normed, count);
    for (Size layer = 0; layer < model.decoder.layers; layer++) {
      side_by_side(model.decoder.blocks[3 * layer + 1].memory, hidden, count, Ending::WRITE);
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
      keep(rows, count, layer, width);
      attend(tower, rows, count, layer, &Row::own, tower.distances);
      finish(block[0], normed, narrow, count);
      project(block[1], count);
      attend(tower, rows, count, layer, &Row::source, nullptr);
      finish(block[1], normed, narrow, count);
      feed_forward(block[2], count);
    }
    const Matrix& head = model.head;
    Operand hidden = operand_for(head, {head_input(count), narrow}, count, converted, threads);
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
  const Size dim, width, threads, narrow, wide;
  float *const x, *const normed, *const projected, *const converted;

  static Size narrow_stride(const Transformer& model) {
    return stride_for(std::max(model.dim, model.width));
  }
  static Size wide_stride(const Transformer& model) {
    return stride_for(std::max(model.widest_out, LOGITS));
  }

  template <class Body>
  void each(Size count, Body body) {
    share(count > 16 ? threads : 1, count, [&](Size start, Size stop, Size) {
      for (Size r = start; r < stop; r++) body(r);
    });
  }

  void embed(const Tower& tower, const Row* rows, Size count) {
    each(count, [&](Size r) {
      const Entry& entry = *rows[r].own;
      const float* position = tower.positions ? tower.positions + entry.position * dim : nullptr;
      if (entry.token == tower.padding) position = tower.padding_position;
      float* to = x + r * narrow;
      tower.embedding.read(entry.token, to);
      for (Size i = 0; i < dim; i++) {
        const float tagged = to[i] + (tower.tag ? tower.tag[i] : 0);
        to[i] = tagged * tower.embedding_scale + (position ? position[i] : 0);
      }
    });
    norm(tower.embedding_norm, x, count);
  }

  // Normalise `x` into `to`, and return that. If there is no such norm, return `x` itself.
  float* norm(const Norm& norm, float* to, Size count) {
    if (!norm.scale) return x;
    each(count, [&](Size r) {
      const Size at = r * narrow;
      if (norm.shift) return normalise(x + at, norm.scale, norm.shift, to + at, dim, model.epsilon);
      normalise_rms(x + at, norm.scale, to + at, dim, model.epsilon);
    });
    return to;
  }

  const float* head_input(Size count) {
    float* hidden = norm(model.decoder.final_norm, normed, count);
    if (model.output_scale == 1) return hidden;
    each(count, [&](Size r) {
      for (Size i = 0; i < dim; i++) hidden[r * narrow + i] *= model.output_scale;
    });
    return hidden;
  }

  // The matrices are of one precision, so their input is converted only once.
  void side_by_side(std::span<const Matrix> matrices, const float* from, Size count,
                    Ending ending) {
    Operand operand = operand_for(matrices[0], {from, narrow}, count, converted, threads);
    float* to = projected;
    for (const Matrix& matrix : matrices) {
      if (!matrix.height) return;
      multiply(matrix, 0, matrix.height, operand, count, to, wide, ending, threads);
      to += matrix.height;
    }
  }

  void project(const Block& block, Size count, Ending ending = Ending::WRITE) {
    const float* from = model.is_pre_norm ? norm(block.norm, normed, count) : x;
    side_by_side(block.inputs, from, count, ending);
  }

  // Add the block's output to the residual.
  void finish(const Block& block, const float* from, Size stride, Size count) {
    const Matrix& matrix = block.output;
    Operand operand = operand_for(matrix, {from, stride}, count, converted, threads);
    multiply(matrix, 0, matrix.height, operand, count, x, narrow, Ending::ADD, threads);
    if (!model.is_pre_norm) norm(block.norm, x, count);
  }

  void keep(const Row* rows, Size count, Size layer, Size column) {
    each(count, [&](Size r) {
      std::copy_n(projected + r * wide + column, 2 * width, rows[r].own->keys(layer, width));
    });
  }

  void attend(const Tower& tower, const Row* rows, Size count, Size layer, Entry* Row::* last,
              const float* distances) {
    Size size = width / tower.heads;
    auto one = size == 64   ? attend_to_entries<64>
               : size == 32 ? attend_to_entries<32>
                            : attend_to_entries<0>;
    each(count, [&](Size r) {
      Scoring scoring{tower.heads, tower.query_scale, distances, tower.reach,
                      rows[r].own->position};
      one(projected + r * wide, rows[r].*last, layer, scoring, width, normed + r * narrow);
    });
  }

  void feed_forward(const Block& block, Size count) {
    const Size ffn = block.inputs[0].height;
    const bool is_gated = block.inputs[1].height;
    if (model.activation == Activation::RELU && !is_gated) {
      project(block, count, Ending::RELU);
    } else {
      project(block, count);
      each(count, [&](Size r) {
        float* row = projected + r * wide;
        activate(row, is_gated ? row + ffn : nullptr, ffn, model.activation);
      });
    }
    finish(block, projected, wide, count);
  }
};
