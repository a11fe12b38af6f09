/* Streams the continuation of a text. Ctrl-C cancels it.
 *
 *     cc complete.c $(pkg-config --cflags --libs glim) -o complete
 *     ./complete MODEL 'The capital of China is'
 */
#include <glim.h>

#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static sem_t may_close;
static glim_finish finish;

static void on_interrupt(int signal_number)
{
    (void)signal_number;
    sem_post(&may_close);
}

/* Runs on the engine's thread. A server would queue the text here, as a blocked write stalls the engine. */
static void on_event(void *user, const glim_event *event)
{
    FILE *out = user;
    if (event->text.length > 0)
        fwrite(event->text.data, 1, event->text.length, out);
    fflush(out);
    if (event->finish == GLIM_FINISH_ERROR)
        fprintf(stderr, "%s\n", event->error);
    finish = event->finish;
    if (finish != GLIM_UNFINISHED)
        sem_post(&may_close);
}

static glim_request_id submit(glim_engine *engine, const char *text, glim_error *err)
{
    glim_request request = glim_request_defaults(engine);
    int32_t *prompt;
    if (!glim_encode(engine, (glim_text){text, strlen(text)}, &prompt, &request.n_prompt, err))
        return 0;
    request.prompt = prompt;
    request.sampling.temperature = 0;
    glim_request_id id = glim_submit(engine, &request, on_event, stdout, err);
    free(prompt);
    return id;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL TEXT\n", argv[0]);
        return 2;
    }
    sem_init(&may_close, 0, 0);
    glim_error err;
    glim_engine *engine = glim_open(&(glim_options){.model = argv[1], .max_num_seqs = 1}, &err);
    signal(SIGINT, on_interrupt);
    glim_request_id id = engine ? submit(engine, argv[2], &err) : 0;
    if (!id) {
        fprintf(stderr, "%s\n", err.message);
        glim_close(engine);
        return 1;
    }

    sem_wait(&may_close);
    glim_cancel(engine, id); /* harmless if it has ended */
    glim_close(engine);      /* waits for the last event */
    puts(finish == GLIM_FINISH_CANCELLED ? " [cancelled]" : "");
    return finish == GLIM_FINISH_ERROR;
}
