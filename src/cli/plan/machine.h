/* The machine that `glim plan` plans for, and the dry run of start-up on it. */
#pragma once

#include "cli/options.h"
#include "engine/worker/worker.h"

static const double GIB = 1 << 30;

/* This machine, or the one that --gpu, --arch, --gpu-memory and --host-memory describe. */
typedef struct {
    device *dev;
    const gpu_card *card; /* null if its speed is unknown */
    bool is_absent_gpu;
} machine;

/* The card that --gpu names, or else a common one of --arch, which is sm_90 by default. */
const gpu_card *absent_gpu_find(const settings *s, error *err);

bool machine_open(machine *m, const settings *s, error *err);
void machine_close(machine *m);

/* The first rank of each pipeline stage of one replica, taken as far as its memory plan. */
typedef struct {
    worker *stages;
    int32_t n_stages;
    const worker *too_large;     /* the stage that is furthest from fitting, if memory was the failure */
    int32_t max_length, n_slots; /* the least that any stage allows */
    int32_t n_pages;
} trial;

/* Succeeds if a server with these settings would start. Free the trial in either case. */
bool trial_run(trial *t, const machine *m, const settings *s, error *err);
void trial_free(trial *t);
