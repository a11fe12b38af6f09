/* The results of the `agents` workload, for people and as JSON. */
#pragma once

#include "base/json.h"
#include "cli/bench/agents.h"

#include <stdio.h>

void agents_log_result(const char *name, const agents_result *result);

/* Prints a paragraph about the tokens of one run. */
void agents_print_details(const workload *w, const agents_result *result, FILE *out);
/* Print the table that compares runs. */
void agents_print_heading(FILE *out);
void agents_print_row(const char *name, const agents_result *result, FILE *out);

/* Adds the result's fields to a workload's object. */
void agents_add_json(json_object *object, const agents_result *result);

/* Prints the result of agents_plan() as JSON, for a client that runs the sessions against another server. */
void agents_print_plan(const agents_result *plan, FILE *out);
