// A linear layer in 16-bit integers, for AVX2, which multiplies twice as many of those a cycle as of float32.
// Each block of BLOCK inputs has its own scale, in the weights and in the activations. See smollm3.py.
#include <stdint.h>
#include <string.h>

enum { BLOCK = 256, PANEL = 16, TILE = 6, CHUNK = 96 };

// The twelve sums stay in registers 0 to 11. A compiler would spill them, so this is assembly.
#define EACH_ROW(DO) DO(0, 0, 1) DO(1, 2, 3) DO(2, 4, 5) DO(3, 6, 7) DO(4, 8, 9) DO(5, 10, 11)
#define IF_ROW(row, code) ".if " #row " < %c[rows]\n" code ".endif\n"
#define CLEAR(row, low, high) "vpxor %%ymm" #low ", %%ymm" #low ", %%ymm" #low "\n vmovdqa %%ymm" #low ", %%ymm" #high "\n"
#define MULTIPLY(row, low, high)                                                                        \
  IF_ROW(row, "vpbroadcastd " #row " * 512(%[inputs]), %%ymm14\n"                                       \
              "vpmaddwd %%ymm14, %%ymm12, %%ymm15\n vpmaddwd %%ymm14, %%ymm13, %%ymm14\n"               \
              "vpaddd %%ymm15, %%ymm" #low ", %%ymm" #low "\n vpaddd %%ymm14, %%ymm" #high ", %%ymm" #high "\n")
#define ADD(sum, scale, offset)                                                                         \
  "vcvtdq2ps %%ymm" #sum ", %%ymm" #sum "\n vmulps %%ymm14, %%ymm" #scale ", %%ymm15\n"                 \
  "vfmadd213ps " offset "(%[sums]), %%ymm15, %%ymm" #sum "\n vmovups %%ymm" #sum ", " offset "(%[sums])\n"
#define STORE(row, low, high)                                                                           \
  IF_ROW(row, "vbroadcastss " #row " * 4(%[input_scales]), %%ymm14\n" ADD(low, 12, #row " * 64")        \
                  ADD(high, 13, #row " * 64 + 32"))

// Adds one block's product to `rows` rows of `sums`. `weights` is [BLOCK / 2][PANEL][2], and `inputs` [rows][BLOCK].
static inline __attribute__((always_inline)) void tile(
    const int rows, const int16_t *weights, const float *weight_scales, const int16_t *inputs,
    const float *input_scales, float *sums) {
  __asm__ volatile(
      EACH_ROW(CLEAR)
      ".p2align 5\n 1: vmovdqu (%[weights]), %%ymm12\n vmovdqu 32(%[weights]), %%ymm13\n prefetcht0 8192(%[weights])\n"
      EACH_ROW(MULTIPLY)
      "add $64, %[weights]\n add $4, %[inputs]\n cmp %[weights], %[end]\n jne 1b\n"
      "vmovups (%[weight_scales]), %%ymm12\n vmovups 32(%[weight_scales]), %%ymm13\n"
      EACH_ROW(STORE) "vzeroupper"
      : [weights] "+&r"(weights), [inputs] "+&r"(inputs)
      : [rows] "i"(rows), [end] "r"(weights + BLOCK * PANEL), [weight_scales] "r"(weight_scales),
        [input_scales] "r"(input_scales), [sums] "r"(sums)
      : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
        "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

// `weights` is [panels][blocks][BLOCK / 2][PANEL][2], `inputs` [blocks][tokens][BLOCK], and `result` [tokens][outputs].
void linear(int64_t tokens, int64_t panels, int64_t blocks, const int16_t *weights, const float *weight_scales,
            const int16_t *inputs, const float *input_scales, float *result) {
  for (int64_t first = 0; first < tokens; first += CHUNK) {
    int64_t count = tokens - first < CHUNK ? tokens - first : CHUNK;
#pragma omp parallel for schedule(dynamic, 4)
    for (int64_t panel = 0; panel < panels; panel++) {
      float sums[CHUNK * PANEL];
      memset(sums, 0, count * PANEL * sizeof(float));
      for (int64_t block = 0; block < blocks; block++)
        for (int64_t row = 0; row < count; row += TILE) {
          int64_t at = panel * blocks + block, token = block * tokens + first + row;
#define ROWS(n)                                                                                    \
  case n:                                                                                          \
    tile(n, weights + at * BLOCK * PANEL, weight_scales + at * PANEL, inputs + token * BLOCK,      \
         input_scales + token, sums + row * PANEL);                                                \
    break;
          switch (count - row < TILE ? count - row : TILE) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
        }
      for (int64_t row = 0; row < count; row++)
        memcpy(result + ((first + row) * panels + panel) * PANEL, sums + row * PANEL, PANEL * sizeof(float));
    }
  }
}
