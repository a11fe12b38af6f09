/* Which of a repository's GGUF models is meant. */
#pragma once

#include "weights/hub/repository.h"

/* A new JSON array of the names of the GGUF files in the listing, or without one in the snapshot. */
json_object *list_gguf_files(const repository *r);

/* The first file of the model whose name ends in `quant`, or with null of the only model. The caller frees
 * it. The error lists the models. */
char *choose_quant(const json_object *names, const char *quant, error *err);
