/* Compiles only if glim's declarations agree with NCCL's own header, or with RCCL's. */
#ifdef GLIM_AMD
#define __HIP_PLATFORM_AMD__
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#include "ops/declarations.h"
#include "ops/nccl_library.h"

FOR_EACH_NCCL_FUNCTION(CHECK_FUNCTION)
FOR_EACH_NCCL_CONSTANT(CHECK_CONSTANT)
