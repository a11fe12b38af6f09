#include "cli/commands.h"

#include "base/common.h"

const command command_table[] = {
    {COMMAND_SERVE, "serve", "model", true, "Serve a model over the OpenAI and Anthropic APIs", run_serve},
    {COMMAND_CHAT, "chat", "model", true, "Talk to a model in the terminal", run_chat},
    {COMMAND_PLAN | COMMAND_SERVE, "plan", "model", true,
     "Estimate whether a model fits, and how fast it can run", run_plan},
    {COMMAND_CHECK, "check", "url", true, "Probe any OpenAI-compatible server for wrong answers", run_check},
    {COMMAND_BENCH, "bench", "workloads", false, "Measure speed against the hardware's limits", run_bench},
    {COMMAND_KERNELS, "kernels", NULL, false, "List the kernels that a device would use", run_kernels},
    {COMMAND_SELFTEST, "selftest", NULL, false, "Test this GPU's kernels, or the links between several GPUs",
     run_selftest},
    {COMMAND_MANUAL, "manual", "format", true, "Print the options as a manual or as shell completions",
     run_manual},
};

const size_t command_count = COUNT_OF(command_table);
