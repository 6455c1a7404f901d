// The activations of a feed-forward block, and the norms around it.
#pragma once

#include "rowwise.h"

// In the order of `_Activation` in models/transformer/_compiled_model.py.
enum class Activation : Size { RELU, GELU, GELU_TANH, SWISH };

INLINE Floats sigmoid(Floats x) {
  Floats small = exponential(smaller(x, -x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// The normal distribution's function, from a Chebyshev fit of erfc that is good to 1.2e-7.
INLINE Floats normal_cdf(Floats x) {
  Floats z = larger(x, -x) * 0.70710678f;
  Floats t = 1 / (1 + z / 2);
  Floats series = splat(0.17087277f);
  for (float term : {-0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f,
                     0.09678418f, 0.37409196f, 1.00002368f, -1.26551223f}) {
    series = series * t + term;
  }
  Floats tail = t * exponential(series - z * z) / 2;
  return x < 0 ? tail : 1 - tail;
}

INLINE Floats activated(Floats x, Activation kind) {
  switch (kind) {
    case Activation::GELU:
      return x * normal_cdf(x);
    case Activation::GELU_TANH:  // (1 + tanh y) / 2 is the sigmoid of 2y
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Activation::SWISH:
      return x * sigmoid(x);
    default:
      return larger(Floats{}, x);
  }
}

// Activate a row in place, and multiply it by its `gate` unless that is null.
inline void activate(float* row, const float* gate, Size width, Activation kind) {
  across(width, EACH(i, n) {
    Floats y = activated(load(row + i, n), kind);
    store(row + i, gate ? y * load(gate + i, n) : y, n);
  });
}

INLINE void normalise_rms(const float* x, const float* scale, float* out, Size dim, float epsilon) {
  Floats squares = {};
  across(dim, EACH(i, n) { squares += load(x + i, n) * load(x + i, n); });
  float inverse = 1 / std::sqrt(sum(squares) / dim + epsilon);
  across(dim, EACH(i, n) { store(out + i, load(x + i, n) * inverse * load(scale + i, n), n); });
}
