// Describes the processor that we are compiling for.
#pragma once

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTOR_REGISTERS 32
#else
#define VECTOR_REGISTERS 16
#endif

// FEATURES names the instruction sets in use. The loader refuses a kernel that this machine could not run.
// The compiler defines each set's macro as 1; one that it does not define stays a name, and is left out.
#define FEATURE_WHEN1 ,
#define SECOND(first, second, ...) second
#define CHOOSE(...) SECOND(__VA_ARGS__)
#define FEATURE_FOR(value, name) CHOOSE(FEATURE_WHEN##value name " ", "", )
#define FEATURE(macro, name) FEATURE_FOR(macro, name)
#define FEATURES \
  FEATURE(__SSE4_2__, "sse4_2") \
  FEATURE(__AVX__, "avx") \
  FEATURE(__AVX2__, "avx2") \
  FEATURE(__FMA__, "fma") \
  FEATURE(__F16C__, "f16c") \
  FEATURE(__BMI2__, "bmi2") \
  FEATURE(__AVX512F__, "avx512f") \
  FEATURE(__AVX512BW__, "avx512bw") \
  FEATURE(__AVX512DQ__, "avx512dq") \
  FEATURE(__AVX512VL__, "avx512vl") \
  FEATURE(__AVX512VBMI__, "avx512vbmi") \
  FEATURE(__AVX512FP16__, "avx512_fp16") \
  FEATURE(__ARM_FEATURE_SVE, "sve")
