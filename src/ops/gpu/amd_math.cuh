/* The functions of math.h that AMD's GPUs have no instruction for. The 64-lane emulator runs these too. */
#pragma once

namespace amd_math
{

/* The hardware's sine loses a rotary angle's low bits, so whole quarter turns come off in double precision,
 * and Taylor's series covers the eighth of a turn that is left on either side. */
DEVICE void sine_and_cosine(float angle, float *sine, float *cosine)
{
    double quarters = angle * M_2_PI, whole = rint(quarters);
    float x = (float)((quarters - whole) * M_PI_2), square = x * x, s = 1, c = 1;
#pragma unroll
    for (int n = 10; n > 0; n -= 2) {
        s = 1 - s * square * (1.0F / (float)(n * (n + 1)));
        c = 1 - c * square * (1.0F / (float)(n * (n - 1)));
    }
    s *= x;
    int quadrant = (int)(whole - 4 * rint(whole / 4)) & 3;
    *sine = (quadrant & 1 ? c : s) * (quadrant & 2 ? -1.0F : 1.0F);
    *cosine = (quadrant & 1 ? s : c) * ((quadrant + 1) & 2 ? -1.0F : 1.0F);
}

/* The quotient makes up for what the sum rounds away. */
DEVICE float log_of_one_plus(float x)
{
    float sum = 1 + x;
    return sum == 1 ? x : logf(sum) * (x / (sum - 1));
}

/* Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7. */
DEVICE float error_function(float x)
{
    float t = 1 / (1 + 0.3275911F * fabsf(x));
    float tail = t * (0.254829592F +
                      t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    return copysignf(1 - tail * expf(-x * x), x);
}

} // namespace amd_math

#ifdef GLIM_EMULATED
#define sincosf amd_math::sine_and_cosine
#define log1pf amd_math::log_of_one_plus
#define erff amd_math::error_function
#else
DEVICE void sincosf(float angle, float *sine, float *cosine)
{
    amd_math::sine_and_cosine(angle, sine, cosine);
}

DEVICE float log1pf(float x)
{
    return amd_math::log_of_one_plus(x);
}

DEVICE float erff(float x)
{
    return amd_math::error_function(x);
}
#endif
