// Moves runs of elements between tensors and tiles. runs.py says what a run is.
#pragma once

// Each of these returns the length of a run, shortened if need be. Its values are first, first + step, and so on.

// Keeps all of the values from `low` to `high`. `stay_within` calls it only if the whole run does not fit.
OUTLINE i64 steps_within(i64 length, i64 first, i64 step, i64 low, i64 high) {
  if (first < low || first > high) return 1;
  u64 room = step > 0 ? (u64)high - first : (u64)first - low, stride = step > 0 ? step : -(u64)step;
  if (!stride) return length;
  u64 steps = stride == 1 ? room : room / stride;
  return steps < (u64)length ? (i64)steps + 1 : length;
}

INLINE i64 stay_within(i64 length, i64 first, i64 step, i64 low, i64 high) {
  i64 last;
  int overflow = __builtin_mul_overflow(step, length - 1, &last) | __builtin_add_overflow(first, last, &last);
  if (LIKELY(!overflow && first >= low && first <= high && last >= low && last <= high)) return length;
  return steps_within(length, first, step, low, high);
}

// Keeps all of the values below `bound`, or none of them.
INLINE i64 stay_below_or_not(i64 length, i64 first, i64 step, i64 bound) {
  return stay_within(length, first, step, first < bound ? INT64_MIN : bound, first < bound ? bound - 1 : INT64_MAX);
}

INLINE i64 stay_above_or_not(i64 length, i64 first, i64 step, i64 bound) {
  return stay_within(length, first, step, first > bound ? bound + 1 : INT64_MIN, first > bound ? INT64_MAX : bound);
}

// Keeps the quotient by `period` the same for all of the values.
INLINE i64 stay_in_period(i64 length, i64 first, i64 step, i64 period) {
  if (first < 0 || period <= 0) return 1;
  return stay_within(length, first < period ? first : first % period, step, 0, period - 1);
}

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Four){__VA_ARGS__})
#endif

// Defines, for one size of element, the copies between a run and a tile's row, and the transposition of rows.
#define MOVES(size, Bits) \
  OUTLINE void gather##size(void *tile, i64 address, i64 step, i64 length) { \
    if (step == size) __builtin_memcpy(tile, (void *)address, length * size); \
    else for (i64 i = 0; i < length; i++) ((Bits *)tile)[i] = *(Bits *)(address + i * step); \
  } \
  OUTLINE void scatter##size(i64 address, i64 step, const void *tile, i64 length) { \
    for (i64 i = 0; i < length; i++) *(Bits *)(address + i * step) = ((const Bits *)tile)[i]; \
  } \
  OUTLINE void transpose##size(void *tile, const void **rows, i64 count, i64 length) { \
    typedef Bits Four __attribute__((vector_size(4 * size), aligned(size))); \
    for (i64 i = 0; i < count; i += 4) { \
      const Four *a = rows[i], *b = rows[i + 1], *c = rows[i + 2], *d = rows[i + 3]; \
      Four *out = (Four *)tile + i / 4; \
      for (i64 j = 0; j < length / 4; j++, out += count) { \
        Four ab0 = SHUFFLE(a[j], b[j], 0, 4, 1, 5), ab1 = SHUFFLE(a[j], b[j], 2, 6, 3, 7); \
        Four cd0 = SHUFFLE(c[j], d[j], 0, 4, 1, 5), cd1 = SHUFFLE(c[j], d[j], 2, 6, 3, 7); \
        out[0] = SHUFFLE(ab0, cd0, 0, 1, 4, 5), out[count / 4] = SHUFFLE(ab0, cd0, 2, 3, 6, 7); \
        out[count / 2] = SHUFFLE(ab1, cd1, 0, 1, 4, 5), out[count / 4 * 3] = SHUFFLE(ab1, cd1, 2, 3, 6, 7); \
      } \
    } \
  }
MOVES(1, u8)
MOVES(2, u16)
MOVES(4, u32)
MOVES(8, u64)

// Converts a table of rows, whose length is a multiple of 8, into a tile.
#ifdef __F16C__
typedef f32 EightFloats __attribute__((vector_size(32), aligned(4)));
typedef u16 EightHalves __attribute__((vector_size(16), aligned(2)));
#define EIGHT_TO_f32(to, from) __asm__("vcvtph2ps %1, %0" : "=x"(*(EightFloats *)(to)) : "x"(*(EightHalves *)(from)))
#define EIGHT_TO_f16(to, from) \
  __asm__("vcvtps2ph $0, %1, %0" : "=x"(*(EightHalves *)(to)) : "x"(*(EightFloats *)(from)))
#else
#define EIGHT_TO_f32(to, from) VECTORIZE for (int k = 0; k < 8; k++) (to)[k] = f16_to_f32((from)[k])
#define EIGHT_TO_f16(to, from) VECTORIZE for (int k = 0; k < 8; k++) (to)[k] = f32_to_f16((from)[k])
#endif

#define CONVERSION(name, To, From) \
  OUTLINE void rows_to_##name(To *tile, const void **rows, i64 count, i64 length) { \
    for (i64 i = 0; i < count; i++, tile += length) { \
      const From *row = rows[i]; \
      for (i64 j = 0; j < length; j += 8) EIGHT_TO_##name(tile + j, row + j); \
    } \
  }
CONVERSION(f32, f32, u16)
CONVERSION(f16, u16, f32)

// A loaded tile that is not copied: each row is read from the tensor if it is whole there, and else from `buffer`.
struct borrowing {
  const void **rows;
  char *buffer;
  i64 count, row_size;
  u64 start, end; // the borrowed rows lie between these addresses
};

INLINE struct borrowing borrowing_of(const void **rows, void *buffer, i64 count, i64 row_size) {
  return (struct borrowing){rows, buffer, count, row_size, UINT64_MAX, 0};
}

// Makes the row at `address` in the tensor a row of the tile.
INLINE void borrow_row(struct borrowing *tile, i64 row, u64 address) {
  tile->rows[row] = (const void *)address;
  // The processor does not foresee short rows that lie far apart.
  if (tile->count > 1 && tile->row_size <= 512)
    for (i64 offset = 0; offset < tile->row_size; offset += 64) __builtin_prefetch((char *)address + offset);
  tile->start = address < tile->start ? address : tile->start;
  tile->end = address + tile->row_size > tile->end ? address + tile->row_size : tile->end;
}

OUTLINE void copy_rows(const void **rows, char *buffer, i64 count, i64 row_size) {
  for (i64 row = 0; row < count; row++, buffer += row_size)
    if (rows[row] != buffer) rows[row] = __builtin_memcpy(buffer, rows[row], row_size);
}

// Takes a copy of the borrowed rows, because the tensor is about to change.
INLINE void copy_borrowed(struct borrowing *tile) {
  if (tile->end) copy_rows(tile->rows, tile->buffer, tile->count, tile->row_size);
  tile->start = UINT64_MAX, tile->end = 0;
}

// Takes a copy of the borrowed rows if a store to this run could change them.
INLINE void copy_borrowed_if_hit(struct borrowing *tile, u64 address, i64 step, i64 length, i64 size) {
  u64 last = address + step * (length - 1);
  if ((step < 0 ? last : address) < tile->end && (step < 0 ? address : last) + size > tile->start) copy_borrowed(tile);
}
