// Vectors of the width that the build targets, in GCC's vector extensions.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))
#define UNROLL _Pragma("GCC unroll 16")

using Size = int64_t;

#ifdef __AVX512F__
constexpr Size LANES = 16;
#else
constexpr Size LANES = 8;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

using Bf16 = uint16_t;

constexpr Size round_up(Size n, Size step) { return (n + step - 1) / step * step; }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

// Keep the first `count` lanes, and set the others to `rest`.
INLINE Floats first(Floats x, Size count, float rest) {
  return count >= LANES ? x : lane_numbers() < int32_t(count) ? x : splat(rest);
}

// Return a bit for each lane that is above `floor`.
INLINE uint32_t lanes_above(Floats x, float floor) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(x, splat(floor), _CMP_GT_OQ);
#else
  return _mm256_movemask_ps(Floats(x > floor));
#endif
}

// Loads and stores of `count` lanes. The lanes that a load leaves out are zero.
INLINE Floats load(const float* from, Size count = LANES) {
  Floats x = {};
  std::memcpy(&x, from, 4 * count);
  return x;
}

INLINE Floats load(const Bf16* from, Size count = LANES) {
  Halves x = {};
  std::memcpy(&x, from, 2 * count);
  return Floats(__builtin_convertvector(x, Words) << 16);
}

INLINE void store(float* to, Floats x, Size count = LANES) { std::memcpy(to, &x, 4 * count); }

INLINE void store(Bf16* to, Floats x, Size count = LANES) {
  Words bits = Words(x), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  Halves narrow = __builtin_convertvector(x == x ? nearest_even : 0x7fc0 + Words{}, Halves);
  std::memcpy(to, &narrow, 2 * count);
}

// Call `body(start, lanes)` over a row. It is inlined twice, so whole vectors need no mask.
template <class Body>
INLINE void across(Size length, Body body) {
  Size start = 0;
  for (; start + LANES <= length; start += LANES) body(start, LANES);
  if (start < length) body(start, length - start);
}
#define EACH(start, lanes) [&](Size start, Size lanes) __attribute__((always_inline))

// Interleave the low halves, or the high halves, of two vectors.
template <int HIGH>
INLINE Floats zip(Floats a, Floats b) {
  Ints lanes = lane_numbers();
  return __builtin_shuffle(a, b, (lanes >> 1) + (lanes & 1) * int(LANES) + int(HIGH * LANES / 2));
}

template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
  UNROLL
  for (int n = LANES / 2; n; n /= 2) x = combine(x, __builtin_shuffle(x, lane_numbers() ^ n));
  return x[0];
}

INLINE float sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
INLINE float maximum(Floats x) { return reduce(x, larger); }
INLINE float minimum(Floats x) { return reduce(x, smaller); }

// Return the sum of each vector, in that vector's lane. Overwrites the vectors.
INLINE Floats sums(Floats (&x)[LANES]) {
  UNROLL
  for (Size half = LANES / 2; half; half /= 2) {
    UNROLL
    for (Size i = 0; i < half; i++) {
      x[i] = zip<0>(x[i], x[i + half]) + zip<1>(x[i], x[i + half]);
    }
  }
  return x[0];
}

INLINE void transpose(Floats (&x)[LANES]) {
  UNROLL
  for (Size n = LANES; n > 1; n /= 2) {
    Floats next[LANES];
    UNROLL
    for (Size i = 0; i < LANES / 2; i++) {
      next[2 * i] = zip<0>(x[i], x[i + LANES / 2]);
      next[2 * i + 1] = zip<1>(x[i], x[i + LANES / 2]);
    }
    UNROLL
    for (Size i = 0; i < LANES; i++) x[i] = next[i];
  }
}

// Adding this rounds a small float to an integer, which is then in the low bits of the sum.
constexpr float ROUNDER = 0x1.8p23f;

// e^x for x <= 0, as 2^n times a Taylor series of the remainder. It keeps NaN, and 0 for -inf.
INLINE Floats exponential(Floats x) {
  Floats rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in an exact part and the rest
  Floats series = r * (1.f / 5040) + 1.f / 720;
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Floats{} : series * Floats((Words(rounded) + 127) << 23);
}

template <class T>
INLINE float row_maximum(const T* row, Size length) {
  Floats most = splat(-INFINITY);
  across(length, EACH(i, n) { most = larger(first(load(row + i, n), n, -INFINITY), most); });
  return maximum(most);
}

// Call `body(start, stop, thread)` on even shares of a range, in torch's own OpenMP threads.
template <class Body>
void share(Size threads, Size count, Body body) {
  if (threads <= 1 || count <= 1) return body(Size(0), count, Size(0));
#pragma omp parallel num_threads(threads)
  {
    Size thread = omp_get_thread_num(), team = omp_get_num_threads();
    body(count * thread / team, count * (thread + 1) / team, thread);
  }
}

// Call `body` with a null pointer of the type that a tensor's element size stands for.
template <class Body>
void with_type(Size element_size, Body body) {
  element_size == 2 ? body(static_cast<Bf16*>(nullptr)) : body(static_cast<float*>(nullptr));
}
