/* `glim chat`: each line of standard input is a turn, and the answers go to standard output. */
#include "base/log.h"
#include "cli/commands.h"
#include "cli/model.h"

#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

/* An answer that the engine's thread writes and the main thread prints, since a terminal may block. */
typedef struct {
    pthread_mutex_t lock;
    buffer text;
    token_list ids;
    glim_finish finish;
    error failure;
} answer;

/* A semaphore, because the handler of Ctrl-C may post to it too. */
static sem_t news;
static volatile sig_atomic_t is_interrupted;

static void on_interrupt(int number)
{
    (void)number;
    is_interrupted = true;
    sem_post(&news);
}

static void on_event(void *user, const glim_event *event)
{
    answer *a = user;
    pthread_mutex_lock(&a->lock);
    buffer_append(&a->text, event->text.data, event->text.length);
    for (size_t i = 0; i < event->n_tokens; i++)
        token_list_append(&a->ids, event->tokens[i].id);
    a->finish = event->finish;
    if (event->finish == GLIM_FINISH_ERROR)
        fail(&a->failure, "%s", event->error);
    sem_post(&news);
    pthread_mutex_unlock(&a->lock);
}

/* Shows control characters as their pictures, so that a model cannot command the terminal. */
static void print_text(span text)
{
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        if (byte < 0x20 && byte != '\n' && byte != '\t')
            printf("\xE2\x90%c", 0x80 + byte);
        else
            putchar(byte);
    }
    fflush(stdout);
}

/* Prints the answer as it grows, until it ends. Ctrl-C ends it early. */
static void follow(glim_engine *engine, glim_request_id id, answer *a)
{
    struct sigaction interrupt = {.sa_handler = on_interrupt, .sa_flags = SA_RESTART}, previous;
    is_interrupted = false;
    sigaction(SIGINT, &interrupt, &previous);
    buffer fresh = {0};
    size_t n_printed = 0;
    for (bool is_finished = false; !is_finished;) {
        sem_wait(&news);
        if (is_interrupted)
            glim_cancel(engine, id);
        pthread_mutex_lock(&a->lock);
        buffer_append(&fresh, buffer_span(&a->text).data + n_printed, a->text.length - n_printed);
        is_finished = a->finish != GLIM_UNFINISHED;
        pthread_mutex_unlock(&a->lock);
        print_text(buffer_span(&fresh));
        n_printed += fresh.length;
        buffer_truncate(&fresh, 0);
    }
    print_text(span_of("\n"));
    buffer_free(&fresh);
    sigaction(SIGINT, &previous, NULL);
}

/* A template wants the thought apart from what was then said. */
static void remember(conversation *c, const parser_setup *setup, const answer *a)
{
    reply_parser p = parser_new(setup);
    for (size_t i = 0; i < a->ids.count; i++)
        parser_add_token(&p, a->ids.ids[i]);
    parser_add_text(&p, buffer_span(&a->text));
    parser_finish(&p, a->finish != GLIM_FINISH_STOP);
    conversation_begin(c, "assistant");
    for (size_t i = 0; i < p.reply.n_blocks; i++) {
        const reply_block *block = &p.reply.blocks[i];
        (block->kind == BLOCK_REASONING ? conversation_add_reasoning
                                        : conversation_set_text)(c, buffer_span(&block->text));
    }
    parser_free(&p);
}

static bool generate(const settings *s, glim_engine *engine, const token_list *prompt, answer *a, error *err)
{
    glim_request request = glim_request_defaults(engine);
    request.prompt = prompt->ids;
    request.n_prompt = prompt->count;
    if (!isnan(s->temperature))
        request.sampling.temperature = (float)s->temperature;
    glim_error cause;
    glim_request_id id = glim_submit(engine, &request, on_event, a, &cause);
    if (!id)
        return fail(err, "%s", cause.message);
    follow(engine, id, a);
    if (a->finish == GLIM_FINISH_LENGTH)
        log_warning("the answer was cut short: the context is full");
    return a->finish != GLIM_FINISH_ERROR || fail(err, "%s", a->failure.message);
}

/* A turn that fails leaves the conversation as it was. */
static bool take_turn(const settings *s, const local_model *m, conversation *c, span said, error *err)
{
    conversation_begin(c, "user");
    conversation_set_text(c, said);
    parser_setup setup = {.tokenizer = glim_describe(m->engine)->tokenizer, .skips_special_tokens = true};
    token_list prompt = {0};
    answer a = {.lock = PTHREAD_MUTEX_INITIALIZER};
    bool ok = chat_template_reply_format(m->template, setup.tokenizer, &setup.format, err) &&
              chat_template_encode(m->template, c, setup.tokenizer, &prompt, NULL, err) &&
              generate(s, m->engine, &prompt, &a, err);
    setup.starts_in_reasoning = thought_after(&setup.format, setup.tokenizer, &prompt) == THOUGHT_OPEN;
    if (ok)
        remember(c, &setup, &a);
    else
        conversation_retract(c);
    buffer_free(&a.text);
    token_list_free(&a.ids);
    token_list_free(&prompt);
    return ok;
}

static bool converse(const settings *s, const local_model *m, conversation *c, error *err)
{
    bool is_interactive = isatty(STDIN_FILENO), ok = true;
    if (is_interactive)
        fputs("Ctrl-C stops an answer, and Ctrl-D leaves.\n", stderr);
    char *line = NULL;
    size_t capacity = 0;
    while (ok) {
        if (is_interactive)
            fputs("\n> ", stderr);
        ssize_t length = getline(&line, &capacity, stdin);
        if (length < 0)
            break;
        while (length > 0 && (line[length - 1] == '\n' || line[length - 1] == '\r'))
            length--;
        span said = span_without_byte_order_mark((span){line, (size_t)length});
        if (said.length == 0 || take_turn(s, m, c, said, err))
            continue;
        /* A person can try something else, but a script's later turns would lack this one. */
        ok = is_interactive;
        if (ok)
            log_error("%s", err->message);
    }
    free(line);
    return ok && (!ferror(stdin) || fail(err, "cannot read standard input"));
}

bool run_chat(const settings *s, error *err)
{
    settings text_only = *s;
    text_only.engine.language_model_only = true;
    local_model m;
    if (!local_model_open(&m, &text_only, err))
        return false;
    sem_init(&news, 0, 0);
    conversation c = conversation_new();
    if (s->system_prompt) {
        conversation_begin(&c, "system");
        conversation_set_text(&c, span_of(s->system_prompt));
    }
    if (s->reasoning_effort)
        conversation_set_effort(&c, span_of(s->reasoning_effort));
    bool ok = converse(s, &m, &c, err);
    conversation_free(&c);
    local_model_close(&m);
    sem_destroy(&news);
    return ok;
}
