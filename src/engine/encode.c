/* The part of glim.h that makes token ids. It reads only what is constant, so it needs no lock. */
#include "engine/engine.h"
#include "text/tokenizer.h"

bool glim_encode(const glim_engine *engine, glim_text text, int32_t **ids, size_t *n_ids, glim_error *err)
{
    const tokenizer *t = glim_describe(engine)->tokenizer;
    token_list tokens = {0};
    error cause;
    bool ok = t ? tokenizer_encode(t, (span){text.data, text.length}, &tokens, &cause)
                : fail(&cause, "the engine was opened with skip_tokenizer");
    if (!ok) {
        token_list_free(&tokens);
        export_error(err, &cause);
    }
    *ids = tokens.ids;
    *n_ids = tokens.count;
    return ok;
}
