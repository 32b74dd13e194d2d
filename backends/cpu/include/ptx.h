// The functions that PTX instructions need beyond numbers.h. emit/ptx.py calls these.
#pragma once

// Returns the bits of a float, or only its sign if it is subnormal.
INLINE u32 flush_subnormal(u32 bits, u32 exponent, u32 sign) {
  return bits & choose((bits & exponent) != 0, 2 * sign - 1, sign);
}

// Return the lesser or the greater number, with -0 below +0. A NaN is the answer only if both are.
#define SKIPPING_NAN(name, Float) \
  INLINE Float name##_skipping_nan_##Float(Float a, Float b) { \
    return name##imum_##Float(choose_##Float(a != a, b, a), choose_##Float(b != b, a, b)); \
  }
SKIPPING_NAN(min, f32)
SKIPPING_NAN(max, f32)
SKIPPING_NAN(min, f64)
SKIPPING_NAN(max, f64)

// Returns `size` with the sign that the product of `a` and `b` has.
INLINE f32 xor_signs(f32 size, f32 a, f32 b) {
  return f32_from_bits(f32_bits(size) | ((f32_bits(a) ^ f32_bits(b)) & SIGN));
}

// Returns a * b + c for 16-bit floats, rounded to odd, so that the rounding to 16 bits that follows is the only one.
INLINE f32 fma_to_odd(f64 a, f64 b, f64 c) {
  f64 product = a * b, sum = product + c, part = sum - product;
  f64 lost = (product - (sum - part)) + (c - part);
  u64 inexact = (lost < 0) | (lost > 0), too_large = inexact & ((lost < 0) != (sum < 0));
  return f64_to_f32_odd(f64_from_bits((f64_bits(sum) - too_large) | inexact));
}

// Return the bits of x with 10 places after the point. `half` is what is added before the rest is cut off.
INLINE u32 f32_to_tf32(f32 x, u32 half) { return choose(x != x, ~SIGN, f32_bits(x) + half) & ~0x1FFFu; }
INLINE u32 f32_to_tf32_rn(f32 x) { return f32_to_tf32(x, 0xFFF + (f32_bits(x) >> 13 & 1)); }
INLINE u32 f32_to_tf32_rna(f32 x) { return f32_to_tf32(x, 0x1000); }
INLINE u32 f32_to_tf32_rz(f32 x) { return f32_to_tf32(x, 0); }

// Returns the nearest 4-bit float. It saturates, and NaN becomes the largest positive one.
INLINE u8 f32_to_e2m1(f32 x) {
  u32 bits = narrow(f32_bits(x) & ~SIGN, 1, 1, 1);
  return choose(x != x, 7, choose(bits < 7, bits, 7) | (f32_bits(x) & SIGN) >> 28);
}

// Return the power of two next below or above the size of x. The smallest, 2^-127, is a subnormal f32.
INLINE u8 f32_to_e8m0_rtz(f32 x) { return f32_bits(x) >> 23; }
INLINE u8 f32_to_e8m0_up(f32 x) {
  u32 magnitude = f32_bits(x) & ~SIGN;
  return choose(magnitude >= INFINITE, 0xFF, choose(magnitude <= 0x400000, 0, (magnitude + 0x7FFFFF) >> 23));
}

INLINE __int128 clamp_integer(__int128 x, __int128 low, __int128 high) { return x < low ? low : x > high ? high : x; }

INLINE unsigned __int128 low_bits(u8 count) { return ((unsigned __int128)1 << (count < 64 ? count : 64)) - 1; }

// Returns `count` bits of x from bit `start` on. If `is_signed`, the last of them fills the rest.
INLINE u64 extract_bits(__int128 x, u8 start, u8 count, int is_signed) {
  u64 field = x >> (start < 64 ? start : 64), mask = low_bits(count), last = mask ^ mask >> 1;
  return is_signed && (field & last) ? field | ~mask : field & mask;
}

// Returns `into` with `count` bits of `field` in place of its own from bit `start` on.
INLINE u64 insert_bits(u64 field, u64 into, u8 start, u8 count) {
  if (start >= 64) return into;
  u64 mask = low_bits(count) << start;
  return (into & ~mask) | (field << start & mask);
}

// Returns, for each position, the bit of `table` whose number is made of the bits of a, b and c there.
INLINE u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  _Pragma("GCC unroll 8") for (int row = 0; row < 8; row++)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}
