// Conversions, minima and maxima. None of them branches, so that loops around them become vector code.
#pragma once

#define REINTERPRET(name, From, To) \
  INLINE To name(From x) { return ((union { From from; To to; }){x}).to; }
REINTERPRET(f32_bits, f32, u32)
REINTERPRET(f64_bits, f64, u64)
REINTERPRET(f32_from_bits, u32, f32)
REINTERPRET(f64_from_bits, u64, f64)

#define SIGN 0x80000000u
#define INFINITE 0x7F800000u

// Returns `condition ? a : b`, in a form that no compiler turns into a jump.
INLINE u32 choose(int condition, u32 a, u32 b) { return (a & -(u32)condition) | (b & ~-(u32)condition); }
INLINE f32 choose_f32(int condition, f32 a, f32 b) {
  return f32_from_bits(choose(condition, f32_bits(a), f32_bits(b)));
}
INLINE f64 choose_f64(int condition, f64 a, f64 b) { return condition ? a : b; }

// These two convert the bits of a number without its sign between f32 and a narrower format, which has `fraction` bits
// after the point and an exponent bias of `bias`.
// Both go on as if the exponent had no top, so the callers deal with infinity and NaN.
INLINE u32 widen(u32 magnitude, int fraction, int bias) {
  f32 subnormal = (f32)(i32)magnitude * f32_from_bits((128 - bias - fraction) << 23);
  u32 normal = (magnitude << (23 - fraction)) + ((127 - bias) << 23);
  return choose((i32)magnitude < 1 << fraction, f32_bits(subnormal), normal);
}

INLINE u32 narrow(u32 magnitude, int fraction, int bias, int to_nearest) {
  int dropped = 23 - fraction;
  u32 half = to_nearest ? (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1) : 0;
  u32 normal = (magnitude - ((127 - bias) << 23) + half) >> dropped;
  // Beside `anchor`, the last place of a float is the format's smallest step, so the addition does the rounding.
  u32 anchor = (151 - bias - fraction) << 23;
  i32 small = (i32)magnitude < (128 - bias) << 23;
  u32 nearest = f32_bits(f32_from_bits(magnitude) + f32_from_bits(anchor)) - anchor;
  u32 truncated = (i32)(f32_from_bits(choose(small, magnitude, 0)) * f32_from_bits((126 + bias + fraction) << 23));
  return choose(small, to_nearest ? nearest : truncated, normal);
}

INLINE f32 f16_to_f32(u16 x) {
  i32 magnitude = x & 0x7FFF;
  return f32_from_bits(widen(magnitude, 10, 15) | choose(magnitude >= 0x7C00, INFINITE, 0) | (u32)(x & 0x8000) << 16);
}
INLINE f32 bf16_to_f32(u16 x) { return f32_from_bits((u32)x << 16); }
INLINE f32 e5m2_to_f32(u8 x) { return f16_to_f32(x << 8); }
INLINE f32 e4m3_to_f32(u8 x) {
  i32 magnitude = x & 0x7F;
  return f32_from_bits(choose(magnitude == 0x7F, 0x7FC00000, widen(magnitude, 3, 7)) | (u32)(x & 0x80) << 24);
}

INLINE f32 e2m1_to_f32(u8 x) { return f32_from_bits(widen(x & 7, 1, 1) | (u32)(x & 8) << 28); }
// Returns the number for a scale, which is a power of two from 2^-127 on, or NaN.
INLINE f32 e8m0_to_f32(u8 x) { return f32_from_bits((u32)x << 23 | choose((x == 0) | (x == 0xFF), 0x400000, 0)); }

// Defines a conversion from f32. What is too large becomes `largest`, and infinity becomes `infinity`.
// As on a GPU, 8-bit floats saturate.
#define NARROWING(name, Bits, fraction, bias, to_nearest, largest, infinity) \
  INLINE Bits name(f32 x) { \
    i32 magnitude = f32_bits(x) & ~SIGN, bits = narrow(magnitude, fraction, bias, to_nearest); \
    bits = choose(magnitude == INFINITE, infinity, bits < largest ? bits : largest); \
    bits = choose(magnitude > (i32)INFINITE, (Bits)-1 >> 1, bits); \
    return bits | (f32_bits(x) & SIGN) >> (32 - 8 * sizeof(Bits)); \
  }
NARROWING(f32_to_f16, u16, 10, 15, 1, 0x7C00, 0x7C00)
NARROWING(f32_to_f16_rtz, u16, 10, 15, 0, 0x7BFF, 0x7C00)
NARROWING(f32_to_e5m2, u8, 2, 15, 1, 0x7B, 0x7B)
NARROWING(f32_to_e5m2_rtz, u8, 2, 15, 0, 0x7B, 0x7C)
NARROWING(f32_to_e4m3, u8, 3, 7, 1, 0x7E, 0x7E)
NARROWING(f32_to_e4m3_rtz, u8, 3, 7, 0, 0x7E, 0x7E)

// Defines the conversions of AMD's 8-bit floats. They have no infinity and no -0, whose bits are their NaN.
// What is too large but finite saturates.
#define FNUZ_NARROWING(name, fraction, bias, to_nearest) \
  INLINE u8 name(f32 x) { \
    i32 magnitude = f32_bits(x) & ~SIGN, bits = narrow(magnitude, fraction, bias, to_nearest); \
    u32 sign = choose(bits != 0, (f32_bits(x) & SIGN) >> 24, 0); \
    return choose(magnitude >= (i32)INFINITE, 0x80, (bits < 0x7F ? bits : 0x7F) | sign); \
  }
#define FNUZ(name, fraction, bias) \
  INLINE f32 name##_to_f32(u8 x) { \
    return f32_from_bits(choose(x == 0x80, 0x7FC00000, widen(x & 0x7F, fraction, bias) | (u32)(x & 0x80) << 24)); \
  } \
  FNUZ_NARROWING(f32_to_##name, fraction, bias, 1) \
  FNUZ_NARROWING(f32_to_##name##_rtz, fraction, bias, 0)
FNUZ(e4m3fnuz, 3, 8)
FNUZ(e5m2fnuz, 2, 16)

INLINE u16 f32_to_bf16(f32 x) { return choose(x != x, ~SIGN, f32_bits(x) + 0x7FFF + (f32_bits(x) >> 16 & 1)) >> 16; }
INLINE u16 f32_to_bf16_rtz(f32 x) { return choose(x != x, ~SIGN, f32_bits(x)) >> 16; }

INLINE f32 f64_to_f32(f64 x) { return x; }
INLINE f32 f64_to_f32_rtz(f64 x) {
  return f32_from_bits(f32_bits(x) - (__builtin_fabs((f32)x) > __builtin_fabs(x)));
}
INLINE f32 f64_to_f32_odd(f64 x) { return f32_from_bits(f32_bits(f64_to_f32_rtz(x)) | ((f32)x != x)); }

// Defines a conversion to an integer, which saturates and gives 0 for NaN. C itself leaves those cases undefined.
#define TO_INTEGER(Float, Integer, low, high) \
  INLINE Integer Float##_to_##Integer(Float x) { \
    int above = x >= (Float)high, inside = (x > (Float)low) & !above; \
    Integer whole = (Integer)(inside ? x : 0); \
    return above ? high : x <= (Float)low ? low : whole; \
  }
#define TO_INTEGERS(Float, bits) \
  TO_INTEGER(Float, i##bits, INT##bits##_MIN, INT##bits##_MAX) \
  TO_INTEGER(Float, u##bits, 0, UINT##bits##_MAX)

#ifdef KNOBS_FAST_MATH
#define IS_NAN(x) 0
#else
#define IS_NAN(x) ((x) != (x))
#endif

// `minnum` and `maxnum` pass over a NaN. `minimum` and `maximum` return it, and put -0 below +0.
#define FLOAT_FUNCTIONS(Float) \
  TO_INTEGERS(Float, 8) TO_INTEGERS(Float, 16) TO_INTEGERS(Float, 32) TO_INTEGERS(Float, 64) \
  INLINE Float minnum_##Float(Float a, Float b) { return choose_##Float((b < a) | IS_NAN(a), b, a); } \
  INLINE Float maxnum_##Float(Float a, Float b) { return choose_##Float((b > a) | IS_NAN(a), b, a); } \
  INLINE Float minimum_##Float(Float a, Float b) { \
    Float lesser = ((b < a) | IS_NAN(b)) ? b : a; \
    return a == b ? Float##_from_bits(Float##_bits(a) | Float##_bits(b)) : lesser; \
  } \
  INLINE Float maximum_##Float(Float a, Float b) { return -minimum_##Float(-a, -b); } \
  /* Returns x, and keeps the compiler from fusing the operations on its two sides. */ \
  INLINE Float rounded_##Float(Float x) { \
    volatile Float stored = x; \
    return stored; \
  }
FLOAT_FUNCTIONS(f32)
FLOAT_FUNCTIONS(f64)

INLINE u32 mulhi_u32(u32 a, u32 b) { return (u64)a * b >> 32; }
INLINE u64 mulhi_u64(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

// Returns four of the eight bytes of `low` and `high`. In each nibble of `choice`, three bits name a byte, and the
// fourth asks for eight copies of that byte's sign in its place.
INLINE u32 permute_bytes(u32 low, u32 high, u32 choice) {
  u32 result = 0;
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++, choice >>= 4) {
    i8 byte = choose((choice & 4) != 0, high, low) >> 8 * (choice & 3);
    result |= (u32)(u8)(choice & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

INLINE u64 reverse_bits(u64 x) {
  x = (x >> 1 & 0x5555555555555555) | (x & 0x5555555555555555) << 1;
  x = (x >> 2 & 0x3333333333333333) | (x & 0x3333333333333333) << 2;
  return __builtin_bswap64((x >> 4 & 0x0F0F0F0F0F0F0F0F) | (x & 0x0F0F0F0F0F0F0F0F) << 4);
}
