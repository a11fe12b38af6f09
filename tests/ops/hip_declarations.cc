/* Compiles only if glim's declarations agree with AMD's own header. */
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include "ops/declarations.h"
#include "ops/gpu/amd_runtime.h"

FOR_EACH_HIP_FUNCTION(CHECK_FUNCTION)
FOR_EACH_HIP_CONSTANT(CHECK_CONSTANT)
