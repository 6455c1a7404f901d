// Products with weights that were packed once, in fp32, bf16 or int8.
//
// All three are laid out in 32-bit words, which hold one, two or four consecutive inputs' weights.
// A row's result has the same bits whatever other rows are multiplied with it.
#pragma once

#include <bit>

#include "simd.h"

constexpr Size VECTORS = LANES == 16 ? 4 : 2;  // in a row of a tile, which must fit in registers
constexpr Size PANEL = VECTORS * LANES;

// The fields of `MatrixFields` in _packed.py.
struct Matrix {
  Size height, width, per_word;
  const uint32_t* words;       // (panels, depth, PANEL), padded with zeros
  const float *scales, *sums;  // in int8, each row's step and the sum of its weights
  const float* bias;           // which may be null

  Size depth() const { return (width + per_word - 1) / per_word; }
  const uint32_t* panel(Size index) const { return words + index * depth() * PANEL; }

  // Unpack a row, as an embedding does. `to` needs room for a whole number of words' weights.
  void read(Size row, float* to) const {
    const uint32_t* word = panel(row / PANEL) + row % PANEL;
    for (Size i = 0; i < width; word += PANEL) {
      if (per_word == 4) {
        for (int shift : {0, 8, 16, 24}) to[i++] = int8_t(*word >> shift) * scales[row];
      } else if (per_word == 2) {
        for (uint32_t bits : {*word << 16, *word & 0xffff0000})
          to[i++] = std::bit_cast<float>(bits);
      } else {
        to[i++] = std::bit_cast<float>(*word);
      }
    }
  }
};

// Rows in the type that a matrix multiplies. An int8 row ends with its lowest value and its step.
struct Operand {
  const float* data;
  Size stride;
};

enum class Ending { WRITE, RELU, ADD };

namespace matmul {

struct Fp32 {
  static constexpr int ROWS = 6;
  static INLINE void add(Floats& sum, Words x, Words w) { sum += Floats(x) * Floats(w); }
};

struct WidenedBf16 {
  static constexpr int ROWS = 4;
  static INLINE void add(Floats& sum, Words x, Words w) {
    sum += Floats(x & 0xffff0000) * Floats(w & 0xffff0000);
    sum += Floats(x << 16) * Floats(w << 16);
  }
};

// Two products are summed in 16 bits. Weights lie within 64 of zero, so that cannot saturate.
// The lanes of `sum` hold integers.
struct Int8 {
  static constexpr int ROWS = LANES == 16 ? 6 : 5;
  static INLINE void add(Floats& sum, Words x, Words w) {
#ifdef __AVX512F__
    auto pairs = _mm512_maddubs_epi16(__m512i(x), __m512i(w));
    Ints fours = Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#else
    auto pairs = _mm256_maddubs_epi16(__m256i(x), __m256i(w));
    Ints fours = Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#endif
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(fours));  // a plain += is put off, and spills
  }
};

#ifdef __AVX512F__
// As assembly, these two instructions need no build of their own.
struct NativeBf16 : Fp32 {
  static INLINE void add(Floats& sum, Words x, Words w) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  }
};

struct Vnni : Int8 {
  static INLINE void add(Floats& sum, Words x, Words w) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  }
};
#endif

struct Tile {
  const Matrix& matrix;
  Size panel;
  Operand x;
  float* out;
  Size out_stride;
  Ending ending;
  const char* ahead;  // this tile's share of the next panel, which it fetches into the cache
  Size ahead_step;
};

template <class Kind, int ROWS>
__attribute__((noinline)) void tile(const Tile& t, Size rows, Floats* out) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return tile<Kind, ROWS - 1>(t, rows, out);
  }
  Floats sums[ROWS][VECTORS] = {};
  const Size depth = t.matrix.depth(), stride = t.x.stride, ahead_step = t.ahead_step;
  const float *w = (const float*)t.matrix.panel(t.panel), *x = t.x.data;
  const char* ahead = t.ahead;
  _Pragma("GCC unroll 2") for (Size k = 0; k < depth; k++, w += PANEL, x++, ahead += ahead_step) {
    __builtin_prefetch(ahead, 0, 2);
    Words weights[VECTORS];
    UNROLL
    for (int v = 0; v < VECTORS; v++) weights[v] = Words(load(w + v * LANES));
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      uint32_t word;
      std::memcpy(&word, x + r * stride, 4);
      UNROLL
      for (int v = 0; v < VECTORS; v++) Kind::add(sums[r][v], word + Words{}, weights[v]);
    }
  }

  UNROLL
  for (int r = 0; r < ROWS; r++) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) out[r * VECTORS + v] = sums[r][v];
  }
}

// Write a tile's sums. This stays apart from `tile`, whose sums would otherwise leave the
// registers.
template <bool IS_INT8>
__attribute__((noinline)) void finish(const Tile& t, Size rows, const Floats* sums) {
  const Size column = t.panel * PANEL, depth = t.matrix.depth();
  const Size columns = std::min(PANEL, t.matrix.height - column), stride = t.x.stride,
             out_stride = t.out_stride;
  const float *scales = t.matrix.scales + column, *totals = t.matrix.sums + column,
              *x = t.x.data + depth;
  const float* bias = t.matrix.bias ? t.matrix.bias + column : nullptr;
  const Ending ending = t.ending;
  float* out = t.out;
  for (Size r = 0; r < rows; r++, sums += VECTORS, x += stride, out += out_stride) {
    across(columns, EACH(i, n) {
      Floats y = sums[i / LANES];
      if (IS_INT8)
        y = __builtin_convertvector(Ints(y), Floats) * x[1] * load(scales + i) +
            x[0] * load(totals + i);
      if (bias) y += load(bias + i, n);
      if (ending == Ending::RELU) y = larger(Floats{}, y);
      store(out + i, ending == Ending::ADD ? y + load(out + i, n) : y, n);
    });
  }
}

template <class Kind>
void panels(const Matrix& matrix, Size start, Size stop, Operand x, Size rows, float* out,
            Size out_stride, Ending ending) {
  // Rows go in blocks that stay in the cache while the panels pass, and tiles are of even height.
  Size depth = matrix.depth(), block = std::max<Size>(1, 16384 / depth) * Kind::ROWS;
  for (Size top = 0; top < rows; top += block) {
    Size count = std::min(block, rows - top), tiles = (count + Kind::ROWS - 1) / Kind::ROWS;
    Size step = std::min<Size>(64, (4 * PANEL + tiles - 1) / tiles);
    for (Size panel = start; panel < stop; panel++) {
      for (Size i = 0; i < tiles; i++) {
        Size row = top + count * i / tiles, end = top + count * (i + 1) / tiles;
        const char* ahead = (const char*)matrix.panel(panel + 1) + i * step * depth;
        float* to = out + row * out_stride + (panel - start) * PANEL;
        Operand own = {x.data + row * x.stride, x.stride};
        Tile t = {matrix, panel, own, to, out_stride, ending, ahead, step};
        Floats sums[Kind::ROWS * VECTORS];
        tile<Kind, Kind::ROWS>(t, end - row, sums);
        finish<std::is_base_of_v<Int8, Kind>>(t, end - row, sums);
      }
    }
  }
}

inline auto panels_for(const Matrix& matrix) {
#ifdef __AVX512F__
  if (matrix.per_word == 4 && __builtin_cpu_supports("avx512vnni")) return panels<Vnni>;
  if (matrix.per_word == 2 && __builtin_cpu_supports("avx512bf16")) return panels<NativeBf16>;
#endif
  return matrix.per_word == 1   ? panels<Fp32>
         : matrix.per_word == 2 ? panels<WidenedBf16>
                                : panels<Int8>;
}

// Round a row to 256 even steps between its lowest and its highest value.
inline void quantise(const float* row, Size width, float* to, Size depth) {
  typedef uint8_t Bytes __attribute__((vector_size(LANES)));
  Floats low = splat(INFINITY), high = -low;
  across(width, EACH(i, n) {
    Floats x = first(load(row + i, n), n, row[0]);
    low = smaller(low, x), high = larger(high, x);
  });
  float lowest = minimum(low), step = std::max(maximum(high) - lowest, 1e-30f) / 255,
        gain = 1 / step;
  across(width, EACH(i, n) {
    Floats scaled = (load(row + i, n) - lowest) * gain;
    asm("" : "+v"(scaled));  // a fused multiply-add would round otherwise than the fallback does
    Bytes levels = __builtin_convertvector(Words(scaled + ROUNDER), Bytes);
    std::memcpy((uint8_t*)to + i, &levels, n);
  });
  to[depth] = lowest, to[depth + 1] = step;
}

}  // namespace matmul

// The floats between two rows of a buffer. The gap spreads rows over the cache's sets.
constexpr Size stride_for(Size width) { return round_up(width, 16) + 16; }

// Convert fp32 rows for `matrix`, if it is narrower, into a `buffer` of `stride_for(depth)` a row.
inline Operand operand_for(const Matrix& matrix, Operand x, Size rows, float* buffer,
                           Size threads) {
  if (matrix.per_word == 1) return x;
  Size width = matrix.width, depth = matrix.depth(), stride = stride_for(depth);
  share(rows > 16 ? threads : 1, rows, [=](Size start, Size stop, Size) {
    for (Size r = start; r < stop; r++) {
      const float* row = x.data + r * x.stride;
      float* to = buffer + r * stride;
      if (matrix.per_word == 4) {
        matmul::quantise(row, width, to, depth);
      } else {
        across(width, EACH(i, n) { store((Bf16*)to + i, load(row + i, n)); });  // zeros follow
      }
    }
  });
  return {buffer, stride};
}

// Multiply by the matrix's rows from `first_row`, a multiple of PANEL, to `last_row`.
inline void multiply(const Matrix& matrix, Size first_row, Size last_row, Operand x, Size rows,
                     float* out, Size out_stride, Ending ending, Size threads) {
  Size offset = first_row / PANEL, count = round_up(last_row, PANEL) / PANEL - offset;
  auto panels = matmul::panels_for(matrix);
  share(threads, count, [&](Size start, Size stop, Size) {
    panels(matrix, offset + start, offset + stop, x, rows, out + start * PANEL, out_stride, ending);
  });
}

EXPORT Size panel_height() { return PANEL; }

EXPORT void linear(Size threads, const Matrix* matrix, Size rows, const float* x, float* buffer,
                   float* out) {
  Operand operand = operand_for(*matrix, {x, matrix->width}, rows, buffer, threads);
  multiply(*matrix, 0, matrix->height, operand, rows, out, matrix->height, Ending::WRITE, threads);
}
