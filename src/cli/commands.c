#include "cli/commands.h"

#include "base/common.h"

const command command_table[] = {
    {COMMAND_SERVE, "serve", "model", true, "Serve a model over the OpenAI API", run_serve},
    {COMMAND_CHAT, "chat", "model", true, "Talk to a model in the terminal", run_chat},
    {COMMAND_PLAN | COMMAND_SERVE, "plan", "model", true, "Say what would fit, and how fast it could run",
     run_plan},
    {COMMAND_CHECK, "check", "url", true, "Probe any OpenAI-compatible server for wrong answers", run_check},
    {COMMAND_BENCH, "bench", "workloads", false, "Measure speed against the hardware's limits", run_bench},
    {COMMAND_KERNELS, "kernels", NULL, false, "List the kernels, and which of them a device gets",
     run_kernels},
    {COMMAND_SELFTEST, "selftest", NULL, false, "Compare this GPU's kernels with the CPU's", run_selftest},
    {COMMAND_MANUAL, "manual", "format", true, "Print the options as a page or as shell completions",
     run_manual},
};

const size_t command_count = COUNT_OF(command_table);
