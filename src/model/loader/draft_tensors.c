/* A draft model's rows of the tensor table. Its layers are those of a dense decoder, with DFlash2's
 * convolutions added. */
#include "model/layers/residual.h"

static void add_convolutions(tensor_scope scope)
{
    const draft_settings *s = &scope.config->draft.settings;
    int64_t hidden = scope.config->checkpoint.hidden_size;
    int64_t n_taps = s->conv_kernel_size;
    int64_t n_deltas = 2 * n_taps * (hidden / s->conv_group_width);
    /* clang-format off */
    const tensor_rule rules[] = {
        {"attention_conv.base_kernel",              {2, n_taps, hidden}, KEEP_FLOATS, IN_LAYER(mixer_conv.base),              REPLICATED, FP8_NEVER, {0.5F, 0.2F}},
        {"attention_conv.kernel_projection.weight", {n_deltas, hidden},  KEEP_MATRIX, IN_LAYER(mixer_conv.projection),        REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"mlp_conv.base_kernel",                    {2, n_taps, hidden}, KEEP_FLOATS, IN_LAYER(feed_forward_conv.base),       REPLICATED, FP8_NEVER, {0.5F, 0.2F}},
        {"mlp_conv.kernel_projection.weight",       {n_deltas, hidden},  KEEP_MATRIX, IN_LAYER(feed_forward_conv.projection), REPLICATED, FP8_NEVER, DUMMY_SMALL},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_NONE, rules, COUNT_OF(rules));
}

/* These run once for each draft, so they are replicated: a split would cost an all-gather each time. */
static void add_transitions(tensor_scope scope)
{
    const draft_settings *s = &scope.config->draft.settings;
    int64_t hidden = scope.config->checkpoint.hidden_size;
    int64_t vocab = s->target_vocab_size;
    int64_t draft_vocab = scope.config->checkpoint.vocab_size;
    /* clang-format off */
    const tensor_rule selector[] = {
        {"candidate_selector.predecessor_codebook",     {vocab, s->rank},       KEEP_EMBEDDING, IN_MODEL(draft.predecessors),      REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"candidate_selector.successor_codebook",       {vocab, s->rank},       KEEP_EMBEDDING, IN_MODEL(draft.successors),        REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"candidate_selector.hidden_projection.weight", {s->rank, hidden},      KEEP_MATRIX,    IN_MODEL(draft.hidden_projection), REPLICATED, FP8_NEVER, DUMMY_UNIT},
    };
    const tensor_rule markov_head[] = {
        {"markov_head.markov_w1.weight",                {vocab, s->rank},       KEEP_EMBEDDING, IN_MODEL(draft.predecessors),      REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"markov_head.markov_w2.weight",                {draft_vocab, s->rank}, KEEP_MATRIX,    IN_MODEL(draft.successors),        REPLICATED, FP8_NEVER, DUMMY_UNIT},
    };
    /* clang-format on */
    if (s->variant == DRAFT_DFLASH2)
        tensors_add(scope, SPLIT_NONE, selector, COUNT_OF(selector));
    else if (s->rank > 0)
        tensors_add(scope, SPLIT_NONE, markov_head, COUNT_OF(markov_head));
}

void tensors_add_draft_model(tensor_list *list, const model_config *config, const checkpoint *files)
{
    const draft_settings *s = &config->draft.settings;
    const checkpoint_config *c = &config->checkpoint;
    int64_t hidden = c->hidden_size;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"fc.weight",           {hidden, s->n_taps * hidden},   KEEP_MATRIX,    IN_MODEL(draft.fc),          REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"hidden_norm.weight",  {hidden},                       KEEP_FLOATS,    IN_MODEL(draft.hidden_norm), REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"norm.weight",         {hidden},                       KEEP_FLOATS,    IN_MODEL(final_norm),        REPLICATED, FP8_NEVER, DUMMY_NORM},
    };
    const tensor_rule embedding =
        {"embed_tokens.weight", {s->target_vocab_size, hidden}, KEEP_EMBEDDING, IN_MODEL(embedding),         REPLICATED, FP8_NEVER, DUMMY_UNIT};
    const tensor_rule lm_head =
        {LM_HEAD_TENSOR,        {c->vocab_size, hidden},        KEEP_MATRIX,    IN_MODEL(lm_head),           BY_ROWS,    FP8_NEVER, DUMMY_UNIT};
    /* clang-format on */
    tensor_scope scope = {.list = list, .config = config, .layer = NO_LAYER};
    tensors_add(scope, SPLIT_NONE, rules, COUNT_OF(rules));
    if (files && checkpoint_has_prefix(files, "embed_tokens."))
        tensors_add(scope, SPLIT_NONE, &embedding, 1);
    if (draft_has_lm_head(config, files))
        tensors_add(scope, SPLIT_LM_HEAD, &lm_head, 1);
    add_transitions(scope);
    for (scope.layer = 0; scope.layer < c->n_layers; scope.layer++) {
        residual_list_tensors(scope);
        GQA_BLOCK.list_tensors(scope);
        MLP_BLOCK.list_tensors(scope);
        if (s->variant == DRAFT_DFLASH2)
            add_convolutions(scope);
    }
}

bool draft_has_lm_head(const model_config *config, const checkpoint *files)
{
    return config->checkpoint.vocab_size < config->draft.settings.target_vocab_size ||
           (files && checkpoint_has_prefix(files, "lm_head."));
}

/* glim chooses the number of drafts from the acceptance that it measures, so it needs no confidence head. The
 * verifier's tensors and t2d serve only in training. */
bool draft_tensor_is_unlisted(const char *name)
{
    static const char *const prefixes[] = {DRAFT_TO_TARGET_TENSOR, "t2d", "confidence_head.",
                                           "verifier_norm.", "verifier_lm_head."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}
