/* Chooses one of a repository's GGUF models by the name of its quantisation. */
#pragma once

#include "weights/hub/repository.h"

/* A new JSON array of the names of the GGUF files in the hub's listing or, when offline, in the cached
 * snapshot. */
json_object *hub_list_gguf_files(const repository *r);

/* The first file of the model whose name ends in `quant`, or of the only model if that is null. The caller
 * frees it. The error lists the models. */
char *hub_choose_quant(const json_object *names, const char *quant, error *err);
