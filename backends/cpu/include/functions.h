// Mathematical functions. The float ones that kernels spend their time in are polynomials without branches, which
// become vector code; they stay within 3 units in the last place. The rest come from libm.
#pragma once

#define PI 3.14159265358979323846
#define SQRT_HALF 0.70710678118654752440
#define LOG2_E 1.44269504f
// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define mul_add __builtin_fmaf
#else
INLINE f32 mul_add(f32 a, f32 b, f32 c) { return a * b + c; }
#endif

// These compute a + b x + c x^2 + ..., two terms at a time, which halves the chain of dependent steps.
#define POLY2(x, a, b) mul_add(x, b, a)
#define POLY3(x, a, b, c) mul_add(x * x, c, POLY2(x, a, b))
#define POLY4(x, a, b, ...) mul_add(x * x, POLY2(x, __VA_ARGS__), POLY2(x, a, b))
#define POLY5(x, a, b, ...) mul_add(x * x, POLY3(x, __VA_ARGS__), POLY2(x, a, b))
#define POLY7(x, a, b, ...) mul_add(x * x, POLY5(x, __VA_ARGS__), POLY2(x, a, b))

// Adding this rounds a small float to an integer n, and leaves n + 63 in the sum's low bits.
#define ROUNDER (0x1.8p23f + 63)

// Returns x * 2^n, for `rounded` = n + ROUNDER. Two factors reach both the subnormals and infinity.
INLINE f32 scale(f32 x, f32 rounded, f32 sign_of_n) {
  u32 shift = (f32_bits(sign_of_n) & SIGN) >> 1;
  return x * f32_from_bits((f32_bits(rounded) << 23) + shift) * f32_from_bits((191 << 23) - shift);
}

// Returns e^x. An x that would underflow, as every masked lane's does, is set aside: that is slow on some processors.
INLINE f32 exp_f32(f32 x) {
  int vanishes = x < -104.0f;
  x = choose_f32(vanishes, 0, choose_f32(x > 89.0f, 89.0f, x));
  f32 rounded = mul_add(x, LOG2_E, ROUNDER), n = rounded - ROUNDER;
  f32 r = mul_add(n, -LN2_LOW, mul_add(n, -LN2_HIGH, x));
  f32 power = POLY7(r, 1.0f, 1.0f, 0.499999934f, 0.166665206f, 0.041668388f, 0.00836871567f, 0.00138145971f);
  return choose_f32(vanishes, 0, scale(power, rounded, x));
}

INLINE f32 exp2_f32(f32 x) {
  int vanishes = x < -150.0f;
  x = choose_f32(vanishes, 0, choose_f32(x > 129.0f, 129.0f, x));
  f32 rounded = x + ROUNDER, r = x - (rounded - ROUNDER);
  f32 power = POLY7(r, 1.0f, 0.693147203f, 0.240226479f, 0.0555033247f, 0.00961843738f, 0.00133988754f,
                    0.000153533591f);
  return choose_f32(vanishes, 0, scale(power, rounded, x));
}

// Splits x into 2^exponent * m with m near 1, and returns ln m by the series of 2 atanh((m - 1) / (m + 1)).
INLINE f32 log_parts(f32 x, f32 *exponent) {
  int subnormal = x < 0x1p-126f;
  u32 bits = f32_bits(x * choose_f32(subnormal, 0x1p24f, 1));
  i32 whole = (i32)(bits - f32_bits(SQRT_HALF)) >> 23;
  f32 f = f32_from_bits(bits - ((u32)whole << 23)) - 1, s = f / (2 + f), z = s * s;
  *exponent = (i32)(whole - choose(subnormal, 24, 0));
  return mul_add(s, mul_add(z, POLY4(z, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f), -f), f);
}

// Returns the logarithm of zero, infinity, NaN or a negative x, and `elsewhere` for any other.
INLINE f32 log_at_edges(f32 x, f32 elsewhere) {
  f32 edge = choose_f32(x == 0, -__builtin_inff(), choose_f32(x < 0, __builtin_nanf(""), x));
  return choose_f32((x > 0) & (x < __builtin_inff()), elsewhere, edge);
}

INLINE f32 log_f32(f32 x) {
  f32 exponent, rest = log_parts(x, &exponent);
  return log_at_edges(x, mul_add(exponent, LN2_HIGH, mul_add(exponent, LN2_LOW, rest)));
}

INLINE f32 log2_f32(f32 x) {
  f32 exponent, rest = log_parts(x, &exponent);
  return log_at_edges(x, mul_add(rest, LOG2_E, exponent));
}

INLINE f32 tanh_f32(f32 x) {
  f32 size = __builtin_fabsf(x), z = x * x;
  f32 series = POLY5(z, -0.333332843f, 0.133315017f, -0.0537444254f, 0.0206537881f, -0.00572080161f);
  f32 far = 1 - 2 / (exp_f32(2 * size) + 1);
  return __builtin_copysignf(choose_f32(size < 0.62f, mul_add(size * z, series, size), far), x);
}

INLINE f32 erf_f32(f32 x) {
  f32 size = __builtin_fabsf(x), z = x * x, t = choose_f32(size > 4, 4, size) - 1;
  f32 series = POLY7(z, 0.128379166f, -0.376126271f, 0.112836002f, -0.0268544445f, 0.00518953519f, -0.000802083995f,
                     7.88911508e-05f);
  f32 log_erfc = POLY7(t, -1.84960556f, -2.63896284f, -0.843167139f, -0.0413041202f, 0.00956705032f, -0.00160284265f,
                       0.000133161314f);
  return __builtin_copysignf(choose_f32(size < 1, mul_add(size, series, size), 1 - exp_f32(log_erfc)), x);
}

#define sin_f32 __builtin_sinf
#define cos_f32 __builtin_cosf
#define sin_f64 __builtin_sin
#define cos_f64 __builtin_cos
#define exp_f64 __builtin_exp
#define exp2_f64 __builtin_exp2
#define log_f64 __builtin_log
#define log2_f64 __builtin_log2
#define tanh_f64 __builtin_tanh
#define erf_f64 __builtin_erf

// libm lacks these, or has them only with a global variable. They are computed in double for both types.
#define lgamma_f32 lgamma_f64
#define sinpi_f32 sinpi_f64
#define cospi_f32 cospi_f64
#define erfinv_f32 erfinv_f64
#define erfcinv_f32 erfcinv_f64
#define erfcx_f32 erfcx_f64

// clang has no builtins for these.
f64 exp10(f64), j0(f64), j1(f64), jn(int, f64), y0(f64), y1(f64), yn(int, f64), lgamma_r(f64, int *sign);

static inline f64 lgamma_f64(f64 x) { return lgamma_r(x, &(int){0}); }

static inline f64 sinpi_f64(f64 x) {
  f64 r = __builtin_remainder(x, 2), size = __builtin_fabs(r);
  return __builtin_copysign(__builtin_sin(PI * (size > 0.5 ? 1 - size : size)), r);
}

static inline f64 cospi_f64(f64 x) { return __builtin_sin(PI * (0.5 - __builtin_fabs(__builtin_remainder(x, 2)))); }

static inline f64 erfcx_f64(f64 x) {
  if (!(x > 25)) return __builtin_exp(x * x) * __builtin_erfc(x);
  f64 term = 1, sum = 1;
  for (int k = 1; k < 10; k++) {
    term *= (0.5 - k) / (x * x);
    sum += term;
  }
  return sum / (x * __builtin_sqrt(PI));
}

// Returns the x >= 0 with erf(x) = `near` and erfc(x) = `far`, by Newton's method on the smaller of the two.
static inline f64 invert_erf(f64 near, f64 far) {
  if (!(far > 0)) return far == 0 ? __builtin_inf() : __builtin_nan("");
  f64 x = near < 0.5 ? near : __builtin_sqrt(-__builtin_log(far)), slope = __builtin_sqrt(PI) / 2;
  for (int round = 0; round < 8; round++) {
    f64 scaled = erfcx_f64(x);
    x += near < 0.5 ? (near - __builtin_erf(x)) * slope * __builtin_exp(x * x)
                    : (__builtin_log(scaled) - x * x - __builtin_log(far)) * slope * scaled;
  }
  return x;
}

static inline f64 erfinv_f64(f64 y) {
  return __builtin_copysign(invert_erf(__builtin_fabs(y), 1 - __builtin_fabs(y)), y);
}

static inline f64 erfcinv_f64(f64 y) { return y > 1 ? -invert_erf(y - 1, 2 - y) : invert_erf(1 - y, y); }

// Returns the modified Bessel function of the first kind, of order 0 or 1, by its power series.
static inline f64 bessel_i(int order, f64 x) {
  f64 term = order ? x / 2 : 1, sum = term;
  for (int k = 1; __builtin_fabs(term) > 0x1p-60 * __builtin_fabs(sum); k++) {
    term *= x * x / (4.0 * k * (k + order));
    sum += term;
  }
  return sum;
}
