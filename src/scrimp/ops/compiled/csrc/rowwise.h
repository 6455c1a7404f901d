// What lies between the matmuls of training: layer norm, dropout with the residual, and the loss.
#pragma once

#include "simd.h"

constexpr float NORM_EPSILON = 1e-5f;  // of scrimp's own models

struct Moments {
  float mean, inverse;  // of the standard deviation
};

INLINE Moments moments(const float* x, Size dim, float epsilon = NORM_EPSILON) {
  Floats total = {}, squares = {};
  across(dim, EACH(i, n) { total += load(x + i, n); });
  float mean = sum(total) / dim;
  across(dim, EACH(i, n) {
    Floats centred = first(load(x + i, n) - mean, n, 0);
    squares += centred * centred;
  });
  return {mean, 1 / std::sqrt(sum(squares) / dim + epsilon)};
}

template <class T>
INLINE void normalise(const float* x, const float* scale, const float* shift, T* out, Size dim,
                      float epsilon = NORM_EPSILON) {
  Moments m = moments(x, dim, epsilon);
  across(dim, EACH(i, n) {
    Floats unit = (load(x + i, n) - m.mean) * m.inverse;
    store(out + i, unit * load(scale + i, n) + load(shift + i, n), n);
  });
}

EXPORT void layer_norm(Size threads, Size rows, Size dim, const float* x, const float* scale,
                       const float* shift, void* out, Size out_size) {
  with_type(out_size, [=]<class T>(T*) {
    share(threads, rows, [=](Size start, Size stop, Size) {
      for (Size r = start; r < stop; r++) {
        normalise(x + r * dim, scale, shift, static_cast<T*>(out) + r * dim, dim);
      }
    });
  });
}

// Add to the three gradients. Each thread sums its own rows, and their sums are added in order.
EXPORT void layer_norm_backward(Size threads, Size rows, Size dim, const void* grad, Size grad_size,
                                const float* inputs, const float* scale, float* inputs_grad,
                                float* scale_grad, float* shift_grad) {
  Size stride = 2 * dim + LANES;  // the gap keeps threads off each other's cache lines
  std::vector<float> buffer(threads * stride);
  float* partial = buffer.data();
  with_type(grad_size, [=]<class T>(T*) {
    share(threads, rows, [=](Size start, Size stop, Size thread) {
      float *scale_sum = partial + thread * stride, *shift_sum = scale_sum + dim;
      for (Size r = start; r < stop; r++) {
        const T* g = static_cast<const T*>(grad) + r * dim;
        const float* x = inputs + r * dim;
        float* x_grad = inputs_grad + r * dim;
        Moments m = moments(x, dim);
        Floats total = {}, along = {};
        across(dim, EACH(i, n) {
          Floats unit = (load(x + i, n) - m.mean) * m.inverse, own = load(g + i, n);
          Floats scaled = own * load(scale + i, n);
          total += scaled, along += scaled * unit;
          store(scale_sum + i, load(scale_sum + i, n) + own * unit, n);
          store(shift_sum + i, load(shift_sum + i, n) + own, n);
        });
        float mean = sum(total) / dim, along_unit = sum(along) / dim;
        across(dim, EACH(i, n) {
          Floats unit = (load(x + i, n) - m.mean) * m.inverse;
          Floats rest = load(g + i, n) * load(scale + i, n) - mean - unit * along_unit;
          store(x_grad + i, load(x_grad + i, n) + rest * m.inverse, n);
        });
      }
    });
  });
  for (float* sums = partial; sums < partial + threads * stride; sums += stride) {
    for (Size i = 0; i < dim; i++) scale_grad[i] += sums[i], shift_grad[i] += sums[dim + i];
  }
}

// out = residual + mask * branch, where `residual` and `pool` may be null. A row's mask is the
// window of `pool` at the top bits of its key times `multiplier`, as in `KeyedDropout`.
EXPORT void add_dropped(Size threads, Size rows, Size dim, const float* residual,
                        const void* branch, Size branch_size, const float* pool,
                        const uint64_t* keys, Size multiplier, Size offset_bits, void* out,
                        Size out_size) {
  with_type(branch_size, [=]<class From>(From*) {
    with_type(out_size, [=]<class To>(To*) {
      share(threads, rows, [=](Size start, Size stop, Size) {
        for (Size r = start; r < stop; r++) {
          const float* mask = pool ? pool + (keys[r] * multiplier >> (64 - offset_bits)) : nullptr;
          across(dim, EACH(i, n) {
            Floats x = load(static_cast<const From*>(branch) + r * dim + i, n);
            if (mask) x *= load(mask + i, n);
            if (residual) x += load(residual + r * dim + i, n);
            store(static_cast<To*>(out) + r * dim + i, x, n);
          });
        }
      });
    });
  });
}

// Write each row's smoothed cross-entropy. With `scales`, turn its logits into their gradient.
EXPORT void cross_entropy(Size threads, Size rows, Size classes, void* logits, Size logit_size,
                          const int64_t* targets, Size ignored, double smoothing,
                          const float* scales, float* losses) {
  float floor = smoothing / classes, confidence = 1 - smoothing;
  with_type(logit_size, [=]<class T>(T*) {
    share(threads, rows, [=](Size start, Size stop, Size) {
      for (Size r = start; r < stop; r++) {
        T* row = static_cast<T*>(logits) + r * classes;
        if (targets[r] == ignored) {
          losses[r] = 0;
          std::fill_n(row, classes, T(0));
          continue;
        }
        constexpr bool keeps_powers = sizeof(T) == 4;  // bf16 would round them twice
        float most = row_maximum(row, classes), expected = load(row + targets[r], 1)[0] - most;
        Floats powers = {}, total = {};
        across(classes, EACH(i, n) {
          Floats x = load(row + i, n) - most, power = first(exponential(x), n, 0);
          powers += power, total += first(x, n, 0);
          if (keeps_powers) store(row + i, power, n);
        });
        float partition = sum(powers);
        losses[r] = std::log(partition) - confidence * expected - (floor ? floor * sum(total) : 0);
        if (!scales) continue;
        float scale = scales[r], gain = scale / partition;
        across(classes, EACH(i, n) {
          Floats power = keeps_powers ? load(row + i, n) : exponential(load(row + i, n) - most);
          store(row + i, power * gain - floor * scale, n);
        });
        float chosen = (std::exp(expected) / partition - floor - confidence) * scale;
        store(row + targets[r], splat(chosen), 1);
      }
    });
  });
}
