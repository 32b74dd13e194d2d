// Matrix products of tiles: c = a b, or c += a b.
//
// `a` is a table of M pointers to rows of K elements. `b` is in panels: its first DOT_PANEL columns for every k, then
// the next ones. `c` is M by N, row-major. A block of c stays in vector registers while one panel streams past it.
#pragma once

#define DOT_LANES(T) (VECTOR_BYTES / (i64)sizeof(T))
#define DOT_VECTORS (VECTOR_REGISTERS / 8)
#define DOT_PANEL(T, N) (N < DOT_VECTORS * DOT_LANES(T) ? N : DOT_VECTORS * DOT_LANES(T))

#define UNROLL _Pragma("GCC unroll 16")
#if defined(__clang__)
#define CONTRACT _Pragma("clang fp contract(fast)")
#define CONTRACTED
#else
#define CONTRACT
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#endif

// Computes ROWS rows of c from row m on, in the panel that starts at column n.
#define DOT_BLOCK(T, N, K, ROWS, from_zero) \
  { \
    Vector sum[8][VECTORS]; \
    const T *row[8]; \
    UNROLL for (int i = 0; i < (ROWS); i++) { \
      row[i] = a[m + i]; \
      UNROLL for (int v = 0; v < VECTORS; v++) \
        sum[i][v] = from_zero ? (Vector){0} : ((Vector *)(c + (m + i) * N + n))[v]; \
    } \
    const Vector *panel = (const Vector *)(b + n * K); \
    _Pragma("GCC unroll 2") for (i64 k = 0; k < K; k++) \
      UNROLL for (int i = 0; i < (ROWS); i++) \
        UNROLL for (int v = 0; v < VECTORS; v++) sum[i][v] += row[i][k] * panel[k * VECTORS + v]; \
    UNROLL for (int i = 0; i < (ROWS); i++) \
      UNROLL for (int v = 0; v < VECTORS; v++) ((Vector *)(c + (m + i) * N + n))[v] = sum[i][v]; \
  }

// Defines the function `name` for one shape. As on a GPU, a product always fuses its multiplications and additions.
#define DEFINE_DOT(name, T, M, N, K, from_zero) \
  OUTLINE CONTRACTED void name(const void **a, const T *b, T *c) { \
    CONTRACT \
    enum { PANEL = DOT_PANEL(T, N), LANES = PANEL < DOT_LANES(T) ? PANEL : DOT_LANES(T), VECTORS = PANEL / LANES }; \
    enum { ROWS = VECTORS < DOT_VECTORS ? 8 : 6, REST = M % ROWS }; \
    typedef T Vector __attribute__((vector_size(LANES * sizeof(T)), aligned(sizeof(T)))); \
    for (i64 n = 0; n < N; n += PANEL) { \
      i64 m = 0; \
      for (; m < M - REST; m += ROWS) DOT_BLOCK(T, N, K, ROWS, from_zero) \
      if (REST > 0) DOT_BLOCK(T, N, K, REST, from_zero) \
    } \
  }
