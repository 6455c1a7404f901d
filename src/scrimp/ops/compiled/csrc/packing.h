// Writing a matrix's rows into the panels that matmul.h reads, rounded as ops/_quantising.py says.
#pragma once

#include "matmul.h"

namespace packing {

constexpr float WEIGHT_LEVELS = 64, TINY = 1e-30f;

// Spread a row's `bytes` over its panel, a word at a time. Zeros fill the last word.
inline void interleave(const Matrix& matrix, Size row, const void* from, Size bytes) {
  uint32_t* word = const_cast<uint32_t*>(matrix.panel(row / PANEL)) + row % PANEL;
  const char* source = static_cast<const char*>(from);
  for (; bytes >= 4; bytes -= 4, source += 4, word += PANEL) std::memcpy(word, source, 4);
  if (bytes) *word = 0, std::memcpy(word, source, bytes);
}

inline void keep_levels(const Matrix& matrix, Size row, const int8_t* levels, float step) {
  typedef int8_t Levels __attribute__((vector_size(LANES)));
  Floats total = {};
  across(matrix.width, EACH(i, n) {
    Levels part = {};
    std::memcpy(&part, levels + i, n);
    total += __builtin_convertvector(__builtin_convertvector(part, Ints), Floats);
  });
  const_cast<float*>(matrix.scales)[row] = step;
  const_cast<float*>(matrix.sums)[row] = sum(total) * step;
  interleave(matrix, row, levels, matrix.width);
}

// Write each weight as a whole number of steps, and return the step.
inline float round_to_levels(const float* row, Size width, int8_t* levels) {
  typedef int8_t Levels __attribute__((vector_size(LANES)));
  Floats largest = splat(TINY), probe = {};
  across(width, EACH(i, n) {
    Floats x = load(row + i, n);
    largest = larger(largest, larger(x, -x)), probe += x * 0;
  });
  // The probe is 0, or NaN if a weight is not finite, which must not pass for a number.
  const float step = maximum(largest) / WEIGHT_LEVELS + sum(probe);
  across(width, EACH(i, n) {
    Levels part = __builtin_convertvector(Ints(load(row + i, n) / step + ROUNDER), Levels);
    std::memcpy(levels + i, &part, n);
  });
  return step;
}

}  // namespace packing

// Convert and keep `count` rows of fp32, of which the first is row `first`.
EXPORT void pack_rows(const Matrix* matrix, Size first, Size count, const float* rows) {
  const Size width = matrix->width;
  std::vector<Bf16> converted(width);
  for (Size row = first; row < first + count; row++, rows += width) {
    if (matrix->per_word == 4) {
      int8_t* levels = reinterpret_cast<int8_t*>(converted.data());
      packing::keep_levels(*matrix, row, levels, packing::round_to_levels(rows, width, levels));
    } else if (matrix->per_word == 2) {
      across(width, EACH(i, n) { store(converted.data() + i, load(rows + i, n), n); });
      packing::interleave(*matrix, row, converted.data(), 2 * width);
    } else {
      packing::interleave(*matrix, row, rows, 4 * width);
    }
  }
}

// The same for rows that are in int8 already, each with its step.
EXPORT void pack_levels(const Matrix* matrix, Size first, Size count, const int8_t* levels,
                        const float* steps) {
  for (Size i = 0; i < count; i++) {
    packing::keep_levels(*matrix, first + i, levels + i * matrix->width, steps[i]);
  }
}
