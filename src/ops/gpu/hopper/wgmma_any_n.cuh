/* wgmma in F16 with its first operand in registers, for every n that is a multiple of 16. All of them
 * accumulate into the start of one array, so that a kernel can choose n for each tile at run time. */
#pragma once

#include "ops/gpu/hopper/wgmma.cuh"

constexpr int WGMMA_N_STEP = 16;

// clang-format off
/* Operands 0 to 4 are the first operand and the descriptor, and the accumulators follow. */
#define RS_NAMES_16 "%5,%6,%7,%8,%9,%10,%11,%12"
#define RS_NAMES_32 RS_NAMES_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define RS_NAMES_48 RS_NAMES_32 ",%21,%22,%23,%24,%25,%26,%27,%28"
#define RS_NAMES_64 RS_NAMES_48 ",%29,%30,%31,%32,%33,%34,%35,%36"
#define RS_NAMES_80 RS_NAMES_64 ",%37,%38,%39,%40,%41,%42,%43,%44"
#define RS_NAMES_96 RS_NAMES_80 ",%45,%46,%47,%48,%49,%50,%51,%52"
#define RS_NAMES_112 RS_NAMES_96 ",%53,%54,%55,%56,%57,%58,%59,%60"
#define RS_NAMES_128 RS_NAMES_112 ",%61,%62,%63,%64,%65,%66,%67,%68"
#define RS_NAMES_144 RS_NAMES_128 ",%69,%70,%71,%72,%73,%74,%75,%76"
#define RS_NAMES_160 RS_NAMES_144 ",%77,%78,%79,%80,%81,%82,%83,%84"
#define RS_NAMES_176 RS_NAMES_160 ",%85,%86,%87,%88,%89,%90,%91,%92"
#define RS_NAMES_192 RS_NAMES_176 ",%93,%94,%95,%96,%97,%98,%99,%100"
#define RS_NAMES_208 RS_NAMES_192 ",%101,%102,%103,%104,%105,%106,%107,%108"
#define RS_NAMES_224 RS_NAMES_208 ",%109,%110,%111,%112,%113,%114,%115,%116"
#define RS_NAMES_240 RS_NAMES_224 ",%117,%118,%119,%120,%121,%122,%123,%124"
#define RS_NAMES_256 RS_NAMES_240 ",%125,%126,%127,%128,%129,%130,%131,%132"
#define RS_SUMS_16 SUMS_4(0), SUMS_4(4)
#define RS_SUMS_32 RS_SUMS_16, SUMS_4(8), SUMS_4(12)
#define RS_SUMS_48 RS_SUMS_32, SUMS_4(16), SUMS_4(20)
#define RS_SUMS_64 RS_SUMS_48, SUMS_4(24), SUMS_4(28)
#define RS_SUMS_80 RS_SUMS_64, SUMS_4(32), SUMS_4(36)
#define RS_SUMS_96 RS_SUMS_80, SUMS_4(40), SUMS_4(44)
#define RS_SUMS_112 RS_SUMS_96, SUMS_4(48), SUMS_4(52)
#define RS_SUMS_128 RS_SUMS_112, SUMS_4(56), SUMS_4(60)
#define RS_SUMS_144 RS_SUMS_128, SUMS_4(64), SUMS_4(68)
#define RS_SUMS_160 RS_SUMS_144, SUMS_4(72), SUMS_4(76)
#define RS_SUMS_176 RS_SUMS_160, SUMS_4(80), SUMS_4(84)
#define RS_SUMS_192 RS_SUMS_176, SUMS_4(88), SUMS_4(92)
#define RS_SUMS_208 RS_SUMS_192, SUMS_4(96), SUMS_4(100)
#define RS_SUMS_224 RS_SUMS_208, SUMS_4(104), SUMS_4(108)
#define RS_SUMS_240 RS_SUMS_224, SUMS_4(112), SUMS_4(116)
#define RS_SUMS_256 RS_SUMS_240, SUMS_4(120), SUMS_4(124)

#define RS_CASE(n)                                                                                     \
    if constexpr (N == n)                                                                              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" RS_NAMES_##n "}, "   \
                     "{%0, %1, %2, %3}, %4, 1, 1, 1, 0;"                                               \
                     : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), RS_SUMS_##n);

/* sums[0 .. N / 2) += a . b */
template <int N, int CAPACITY>
DEVICE void wgmma_f16_any_n(float (&sums)[CAPACITY], uint32_t (&a)[4], uint64_t b)
{
    static_assert(N % WGMMA_N_STEP == 0 && N / 2 <= CAPACITY);
    RS_CASE(16) RS_CASE(32) RS_CASE(48) RS_CASE(64) RS_CASE(80) RS_CASE(96) RS_CASE(112) RS_CASE(128)
    RS_CASE(144) RS_CASE(160) RS_CASE(176) RS_CASE(192) RS_CASE(208) RS_CASE(224) RS_CASE(240) RS_CASE(256)
}
// clang-format on
