/* Each vendor's matrix instructions, with the register layouts of its manual. They are out of line, since the
 * kernels have hundreds of uses of them to compile. */
#pragma once

#include <cstdint>

#ifdef GLIM_AMD

/* V_MFMA_F32_16X16X16_BF16, D = A . B + C. A[i][k] is item k % 4 of lane 16 (k / 4) + i, B[k][j] is item
 * k % 4 of lane 16 (k / 4) + j, and D[i][j] is register i % 4 of lane 16 (i / 4) + j. */
void mfma_bf16(float (&d)[4], const uint32_t (&a)[2], const uint32_t (&b)[2]);

#else

void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void ldmatrix(uint32_t (&m)[4], const void *row);
void ldmatrix_transposed(uint32_t (&m)[4], const void *row);

#endif
