/* Reads config.json's quantization_config. */
#pragma once

#include "model/config/checkpoint_config.h"

#define REFUSAL_OF_EXL3 "EXL3 is not supported; choose a GGUF, NVFP4 or INT4 upload of the model"
#define REFUSAL_OF_CSF                                                                                       \
    "compressed NVFP4 scales (csf_32x2_v1, as in NVIDIA's FP4-Local) are not supported; choose an NVFP4 "    \
    "upload with plain scales"

/* Leaves `formats` unchanged if `object` is null or has no quantization_config. A method that glim cannot run
 * is an error. */
bool quantization_config_read(declared_formats *formats, const json_object *object, error *err);
