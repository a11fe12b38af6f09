#include "cluster/identity.h"

#include <stdio.h>

static prefix_key digest_and_free(buffer *all)
{
    prefix_key digest = prefix_key_of_salt(buffer_span(all));
    buffer_free(all);
    return digest;
}

prefix_key identity_of_config(const model_config *c)
{
    /* clang-format off */
    const double values[] = {
        c->architecture, c->vocab_size, c->hidden_size, c->dense_width, c->norm_eps, c->swiglu_limit, c->n_layers,
        c->residual.n_streams, c->residual.sinkhorn_iters, c->residual.mix_eps,
        c->kda.n_heads, c->kda.head_dim, c->kda.n_taps, c->kda.gate_bound,
        c->mla.n_heads, c->mla.q_rank, c->mla.kv_rank, c->mla.nope_dim, c->mla.rope_dim, c->mla.v_dim,
        c->mla.rope_interleaved, c->gqa.n_heads, c->gqa.n_kv_heads, c->gqa.head_dim, c->gqa.has_norms,
        c->rope.width, c->rope.theta, c->rope.factor, c->rope.low_turns, c->rope.high_turns, c->rope.original_positions,
        c->indexer.n_heads, c->indexer.head_dim, c->indexer.top_k, c->indexer.pool, c->indexer.rope_interleaved,
        c->indexer.norm_eps, c->indexer.drafts_share_selection,
        c->moe.n_experts, c->moe.top_k, c->moe.width, c->moe.shared_width, c->moe.normalise, c->moe.scale,
    };
    /* clang-format on */
    buffer all = {0};
    buffer_append(&all, values, sizeof values);
    for (const layer_config *layer = c->layers; layer < c->layers + c->n_layers; layer++)
        buffer_printf(&all, "%d%d%d", layer->mixer, layer->feed_forward, layer->has_indexer);
    return digest_and_free(&all);
}

bool identity_of_model(prefix_key *identity, const prefix_key *of_config, const model_weights *weights,
                       error *err)
{
    buffer all = {0};
    buffer_append(&all, of_config, sizeof *of_config);
    bool ok = weights_sample(weights, &all, err);
    *identity = digest_and_free(&all);
    return ok;
}

identity_text identity_spell(const prefix_key *identity)
{
    identity_text spelled;
    for (size_t i = 0; i < sizeof spelled.text / 2; i++)
        snprintf(spelled.text + 2 * i, 3, "%02x", identity->bytes[i]);
    return spelled;
}
