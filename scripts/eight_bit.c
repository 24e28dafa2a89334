// The kernels of eight_bit.py. All tensors but the codes and their scales are bfloat16.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define UNROLLED _Pragma("GCC unroll 16")

enum { BLOCK = 256, WORDS = BLOCK / 4, PANEL = 32, OFFSET = 128, TILE = 10, CHUNK = 100, HEAD = 128, GROUP = 4 };

static inline __m512 widened(const uint16_t *from) {
  return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)from)), 16);
}
static inline __m512i rounded(__m512 x) { return _mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(x)); }
static inline void store(uint16_t *to, __m512 x) { _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(x)); }

// A whole power of two, and a series for the rest.
static inline __m512 exponential(__m512 x) {
  x = _mm512_min_ps(_mm512_max_ps(x, _mm512_set1_ps(-60)), _mm512_set1_ps(60));
  __m512 power = _mm512_roundscale_ps(x * (float)M_LOG2E, 0);
  x -= power * (float)M_LN2;
  return _mm512_scalef_ps(1 + x * (1 + x * (0.5f + x * (1.f / 6 + x * (1.f / 24)))), power);
}

// What `tile` adds to a block's product that depends on one side alone, negated. Weights are raised by OFFSET here,
// except in the first word of every three.
static int32_t own_terms(int8_t *codes, int64_t of_weights) {
  __m512i terms = _mm512_setzero_si512(), offset = _mm512_set1_epi8(OFFSET);
  UNROLLED for (int first = 0; first < WORDS; first += 16) {
    __mmask16 starts = 0x1249249249249249 >> first;
    __m512i own = _mm512_loadu_si512(codes + 4 * first), next = _mm512_maskz_loadu_epi32(starts, codes + 4 * first + 4);
    terms = _mm512_dpbusd_epi32(terms, next ^ offset, _mm512_maskz_mov_epi32(starts, own));
    if (of_weights) _mm512_mask_storeu_epi32(codes + 4 * first, ~starts, own ^ offset);
    else terms = _mm512_dpbusd_epi32(terms, offset, _mm512_mask_mov_epi32(own, starts, _mm512_sub_epi8(_mm512_setzero_si512(), own)));
  }
  return -_mm512_reduce_add_epi32(terms);
}

// From [rows][blocks][BLOCK] to `codes` [blocks][rows][BLOCK], with `scales` and `surplus` [blocks][rows].
// Each block is rotated first, which spreads its outliers and leaves products as they are.
void quantise(int64_t rows, int64_t blocks, int64_t of_weights, const uint16_t *values, int8_t *codes, float *scales,
              int32_t *surplus) {
#pragma omp parallel for if (rows > TILE)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t block = 0; block < blocks; block++) {
      __m512 v[BLOCK / 16], largest = _mm512_set1_ps(1e-30f);
      UNROLLED for (int i = 0; i < BLOCK / 16; i++) {  // a Hadamard transform: within each vector, then across them
        __m512 x = widened(values + (row * blocks + block) * BLOCK + 16 * i), y;
        y = _mm512_permute_ps(x, 0xB1), x = _mm512_mask_sub_ps(x + y, 0xAAAA, y, x);
        y = _mm512_permute_ps(x, 0x4E), x = _mm512_mask_sub_ps(x + y, 0xCCCC, y, x);
        y = _mm512_shuffle_f32x4(x, x, 0xB1), x = _mm512_mask_sub_ps(x + y, 0xF0F0, y, x);
        y = _mm512_shuffle_f32x4(x, x, 0x4E), v[i] = _mm512_mask_sub_ps(x + y, 0xFF00, y, x);
      }
      UNROLLED for (int bit = 1; bit < BLOCK / 16; bit *= 2)
        UNROLLED for (int i = 0; i < BLOCK / 16; i++)
          if (!(i & bit)) {
            __m512 x = v[i], y = v[i | bit];
            v[i] = x + y, v[i | bit] = x - y;
          }
      UNROLLED for (int i = 0; i < BLOCK / 16; i++) largest = _mm512_max_ps(largest, _mm512_abs_ps(v[i]));
      float scale = _mm512_reduce_max_ps(largest) / 63;
      int64_t at = block * rows + row;
      UNROLLED for (int i = 0; i < BLOCK / 16; i++)
        _mm_storeu_si128((void *)(codes + at * BLOCK + 16 * i), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(v[i] * (1 / scale))));
      scales[at] = scale / sqrtf(BLOCK), surplus[at] = own_terms(codes + at * BLOCK, of_weights);
    }
}

// Adds one block's product to `count` rows of `totals`. Of every three words of four codes, the first two share one
// multiplication, as (a0 + w1)(a1 + w0) (Winograd, 1968), which keeps the adders as busy as the multipliers.
static inline __attribute__((always_inline)) void tile(
    const int count, const __m512i *weights, const float *weight_scales, const int32_t *weight_surplus,
    const int32_t *words, const float *scales, const int32_t *surplus, __m512 *totals, const char *ahead, int64_t stride) {
  __m512i sums[TILE][2];
  UNROLLED for (int t = 0; t < count; t++)
    UNROLLED for (int half = 0; half < 2; half++) {
      __m512i start = _mm512_add_epi32(_mm512_set1_epi32(surplus[t]), _mm512_loadu_si512(weight_surplus + 16 * half));
      sums[t][half] = _mm512_dpbusd_epi32(start, weights[2 * (WORDS - 1) + half], _mm512_set1_epi32(words[t * WORDS + WORDS - 1]));
    }
  for (int at = 0; at < WORDS - 1; at += 3, weights += 6, ahead += stride) {
    _mm_prefetch(ahead, _MM_HINT_T1);
    if (stride > 64) _mm_prefetch(ahead + 64, _MM_HINT_T1);
    if (stride > 128) _mm_prefetch(ahead + 128, _MM_HINT_T1);
    if (stride > 192) UNROLLED for (int line = 3; line < 6; line++) _mm_prefetch(ahead + 64 * line, _MM_HINT_T1);
    __m512i w[6];
    UNROLLED for (int i = 0; i < 6; i++) w[i] = weights[i];
    UNROLLED for (int t = 0; t < count; t++) {
      const int32_t *own = words + t * WORDS + at;
      __m512i a, b, c, d;  // With intrinsics the compiler copies the sums at every turn.
      __asm__(
          "vpbroadcastd %[a0], %[a]\n vpbroadcastd %[a1], %[b]\n"
          "vpaddb %[a], %[w2], %[c]\n vpaddb %[b], %[w0], %[d]\n vpdpbusd %[d], %[c], %[low]\n"
          "vpbroadcastd %[a2], %[c]\n vpdpbusd %[c], %[w5], %[high]\n"
          "vpaddb %[a], %[w3], %[a]\n vpaddb %[b], %[w1], %[b]\n vpdpbusd %[b], %[a], %[high]\n vpdpbusd %[c], %[w4], %[low]"
          : [low] "+v"(sums[t][0]), [high] "+v"(sums[t][1]), [a] "=&v"(a), [b] "=&v"(b), [c] "=&v"(c), [d] "=&v"(d)
          : [a0] "m"(own[0]), [a1] "m"(own[1]), [a2] "m"(own[2]), [w0] "v"(w[0]), [w1] "v"(w[1]), [w2] "v"(w[2]),
            [w3] "v"(w[3]), [w4] "v"(w[4]), [w5] "v"(w[5]));
    }
  }
  UNROLLED for (int t = 0; t < count; t++)
    UNROLLED for (int half = 0; half < 2; half++)
      totals[2 * t + half] += _mm512_cvtepi32_ps(sums[t][half]) * _mm512_loadu_ps(weight_scales + 16 * half) * scales[t];
}

// `weights` is [panels][blocks][BLOCK / 4][PANEL][4]. If `gated`, a panel gives SiLU of its first half times its second.
void linear(int64_t tokens, int64_t panels, int64_t blocks, int64_t gated, const uint8_t *weights,
            const float *weight_scales, const int32_t *weight_surplus, const uint16_t *inputs, uint16_t *result) {
  int8_t *codes = aligned_alloc(64, CHUNK * blocks * BLOCK);
  float scales[CHUNK * blocks];
  int32_t surplus[CHUNK * blocks];
  for (int64_t first = 0; first < tokens; first += CHUNK) {
    int64_t count = tokens - first < CHUNK ? tokens - first : CHUNK, tiles = (count + TILE - 1) / TILE;
    int64_t starts[CHUNK / TILE + 1], share = BLOCK * PANEL / tiles, stride = 12 * PANEL / tiles;
    for (int64_t part = 0; part <= tiles; part++) starts[part] = count * part / tiles;
    quantise(count, blocks, 0, inputs + first * blocks * BLOCK, codes, scales, surplus);
#pragma omp parallel for schedule(guided, 2)
    for (int64_t panel = 0; panel < panels; panel++) {
      __m512 totals[2 * CHUNK];
      memset(totals, 0, 2 * count * sizeof(__m512));
      for (int64_t block = 0; block < blocks; block++)
        for (int64_t part = 0; part < tiles; part++) {
          int64_t at = panel * blocks + block, row = starts[part], token = block * count + row;
          const uint8_t *own = weights + at * BLOCK * PANEL;
#define COUNT(n)                                                                                                 \
  case n:                                                                                                        \
    tile(n, (void *)own, weight_scales + at * PANEL, weight_surplus + at * PANEL, (void *)(codes + token * BLOCK), \
         scales + token, surplus + token, totals + 2 * row, (char *)own + BLOCK * PANEL + share * part, stride);  \
    break;
          switch (starts[part + 1] - row) {
            COUNT(1) COUNT(2) COUNT(3) COUNT(4) COUNT(5) COUNT(6) COUNT(7) COUNT(8) COUNT(9) COUNT(10)
          }
        }
      for (int64_t row = 0; row < count; row++) {
        int64_t at = ((first + row) * panels + panel) * PANEL;
        __m512 low = totals[2 * row], high = totals[2 * row + 1];
        if (gated) store(result + at / 2, low * high / (1 + exponential(-low)));
        else store(result + at, low), store(result + at + 16, high);
      }
    }
  }
  free(codes);
}

// RMSNorm with an epsilon of 1e-6, rounded where transformers rounds it.
void normalise(int64_t rows, int64_t width, const uint16_t *weights, const uint16_t *values, uint16_t *result) {
  for (int64_t row = 0; row < rows; row++, values += width, result += width) {
    __m512 squares = _mm512_setzero_ps();
    for (int64_t at = 0; at < width; at += 16) squares += widened(values + at) * widened(values + at);
    float scale = 1 / sqrtf(_mm512_reduce_add_ps(squares) / width + 1e-6f);
    for (int64_t at = 0; at < width; at += 16)
      store(result + at, (__m512)_mm512_slli_epi32(rounded(widened(values + at) * scale), 16) * widened(weights + at));
  }
}

static inline __m512 add_pairs(__m512 a, __m512 b) { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); }
static inline __m512 add_halves(__m512 a, __m512 b) { return _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xEE); }
static inline __m512 add_lanes(__m512 a, __m512 b) { return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD); }

// One token's GROUP queries on one head of the keys. A vector of scores holds four keys by GROUP queries.
static void attend(int64_t length, const uint16_t *query, const uint16_t *keys, const uint16_t *values,
                   const uint8_t *mask, uint16_t *result) {
  int32_t seen[length + 44], count = 0;
  for (int32_t at = 0; at < length; at++) seen[count] = at * HEAD, count += mask[at];
  if (!count) return (void)memset(result, 0, GROUP * HEAD * sizeof *result);
  for (int at = count; at < count + 44; at++) seen[at] = seen[count - 1];
  int32_t quads = (count + 3) / 4;
  __m512 scores[quads], largest = _mm512_set1_ps(-1e30f), total = _mm512_setzero_ps();
  for (int quad = 0; quad < quads; quad++) {
    __m512 of_key[4];
    UNROLLED for (int k = 0; k < 4; k++) {
      __m512 s[GROUP] = {0};
      UNROLLED for (int part = 0; part < HEAD; part += 32) {
        __m512bh key = (__m512bh)_mm512_loadu_si512(keys + seen[4 * quad + k] + part);
        _mm_prefetch(keys + seen[4 * quad + k + 40] + part, _MM_HINT_T1);
        UNROLLED for (int g = 0; g < GROUP; g++)
          s[g] = _mm512_dpbf16_ps(s[g], key, (__m512bh)_mm512_loadu_si512(query + g * HEAD + part));
      }
      of_key[k] = add_halves(add_pairs(s[0], s[1]), add_pairs(s[2], s[3]));
    }
    scores[quad] = add_lanes(add_lanes(of_key[0], of_key[1]), add_lanes(of_key[2], of_key[3])) * (1 / sqrtf(HEAD));
    largest = _mm512_max_ps(largest, scores[quad]);
  }
  largest = _mm512_max_ps(largest, _mm512_shuffle_f32x4(largest, largest, 0xB1));
  largest = _mm512_max_ps(largest, _mm512_shuffle_f32x4(largest, largest, 0x4E));
  for (int quad = 0; quad < quads; quad++) {  // Lanes 0 and 2 get the weights of two keys each, as pairs of bfloat16.
    int left = count - 4 * quad;
    __m512 weights = _mm512_maskz_mov_ps(left < 4 ? (1 << 4 * left) - 1 : 0xFFFF, exponential(scores[quad] - largest));
    __m512i own = rounded(weights);
    total += weights, scores[quad] = (__m512)(own | _mm512_slli_epi32(_mm512_shuffle_i32x4(own, own, 0xB1), 16));
  }
  total = add_lanes(total, total), total = add_lanes(total, total);
  for (int half = 0; half < HEAD; half += 64) {
    __m512 sums[GROUP][4] = {0};
    for (int at = 0; at < count; at += 2)
      UNROLLED for (int part = 0; part < 2; part++) {
        const uint16_t *from = values + half + 32 * part;
        __m512i one = _mm512_loadu_si512(from + seen[at]), other = _mm512_loadu_si512(from + seen[at + 1]);
        if (!half)
          UNROLLED for (int line = 0; line < 4; line++) _mm_prefetch(values + seen[at + 40 + part] + 32 * line, _MM_HINT_T1);
        __m512bh low = (__m512bh)_mm512_unpacklo_epi16(one, other), high = (__m512bh)_mm512_unpackhi_epi16(one, other);
        UNROLLED for (int g = 0; g < GROUP; g++) {
          __m512bh pair = (__m512bh)_mm512_set1_epi32(((int32_t *)scores)[GROUP * at + g]);
          sums[g][2 * part] = _mm512_dpbf16_ps(sums[g][2 * part], low, pair);
          sums[g][2 * part + 1] = _mm512_dpbf16_ps(sums[g][2 * part + 1], high, pair);
        }
      }
    UNROLLED for (int g = 0; g < GROUP; g++)
      UNROLLED for (int part = 0; part < 2; part++) {
        __m512i low = rounded(sums[g][2 * part] / total[g]), high = rounded(sums[g][2 * part + 1] / total[g]);
        _mm512_storeu_si512(result + g * HEAD + half + 32 * part, _mm512_packus_epi32(low, high));
      }
  }
}

// `queries` and `result` are [rows][tokens][heads][GROUP][HEAD], and `mask` is [rows][tokens][length], true where seen.
void attention(int64_t rows, int64_t heads, int64_t length, int64_t tokens, int64_t row_stride, int64_t head_stride,
               const uint16_t *queries, const uint16_t *keys, const uint16_t *values, const uint8_t *mask, uint16_t *result) {
#pragma omp parallel for
  for (int64_t pair = 0; pair < rows * heads; pair++) {
    int64_t row = pair / heads, start = row * row_stride + pair % heads * head_stride;
    for (int64_t token = row * tokens; token < (row + 1) * tokens; token++) {
      int64_t at = (token * heads + pair % heads) * GROUP * HEAD;
      attend(length, queries + at, keys + start, values + start, mask + token * length, result + at);
    }
  }
}
