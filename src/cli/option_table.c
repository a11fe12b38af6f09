/* Every option of every command, in the order that help lists them. */
#include "cli/option_table.h"

#include "base/common.h"

#define FIELD(member) offsetof(settings, member)

enum {
    MODEL_COMMANDS = COMMAND_SERVE | COMMAND_CHAT,
    ALL_COMMANDS = COMMAND_SERVE | COMMAND_CHAT | COMMAND_BENCH,
};

const option option_table[] = {
    {"model", MODEL_COMMANDS, OPTION_TEXT, FIELD(engine.model), "MODEL",
     .help = "The checkpoint's folder, if it is not given as the first argument"},

    {"host", COMMAND_SERVE, OPTION_TEXT, FIELD(host), "ADDRESS", "127.0.0.1",
     .help = "Where to listen; 0.0.0.0 or :: lets other machines in"},
    {"port", COMMAND_SERVE, OPTION_SIZE, FIELD(port), "N", "8000", 0, 65535,
     .help = "The port; 0 takes any free one"},
    {"served-model-name", COMMAND_SERVE, OPTION_WORDS, FIELD(server.names), "NAME...",
     .help = "The model's names in the API; by default, MODEL as it was typed"},
    {"disable-uvicorn-access-log", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.disable_access_log),
     .help = "Do not log a line for each request"},
    {"skip-tokenizer-init", COMMAND_SERVE, OPTION_SWITCH, FIELD(engine.skip_tokenizer),
     .help = "Read no tokenizer, and serve token ids only"},

    {"system-prompt", COMMAND_CHAT, OPTION_TEXT, FIELD(system_prompt), "TEXT",
     .help = "Opens the conversation"},
    {"reasoning-effort", COMMAND_CHAT, OPTION_TEXT, FIELD(reasoning_effort), "EFFORT",
     .help = "Passed to the chat template, which may know low and high"},
    {"temperature", COMMAND_CHAT, OPTION_REAL, FIELD(temperature), "T", NULL, 0, 100,
     .help = "0 takes the most likely token; by default, the checkpoint's"},

    {"workloads", COMMAND_BENCH, OPTION_WORDS, FIELD(workloads), "WORKLOAD...",
     .help = "By default deep, wide-decode, wide-prefill, dsa-decode and dsa-prefill; there are also "
             "deep-128k, wide-decode-8k and wide-prefill-128k, and toy-decode and toy-prefill for a CPU"},
    {"json", COMMAND_BENCH, OPTION_SWITCH, FIELD(json), .help = "Print the results as JSON"},

    {"device", ALL_COMMANDS, OPTION_CHOICE, FIELD(engine.device), "auto|cpu|cuda", "auto",
     .help = "auto takes the GPU, if there is one"},
    {"dtype", ALL_COMMANDS, OPTION_CHOICE, FIELD(engine.dtype), "auto|bfloat16|float32", "auto",
     .help = "Of activations and the cache; auto is bfloat16, and float32 is for the CPU"},
    {"load-format", MODEL_COMMANDS, OPTION_CHOICE, FIELD(engine.load_format), "auto|safetensors|dummy",
     "auto", .help = "dummy makes random weights, and reads none"},
    {"max-model-len", ALL_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_model_len), "N|auto", "auto", 1,
     INT32_MAX, .help = "Tokens of prompt and output in one request; auto is as many as fit"},
    {"max-num-seqs", MODEL_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_num_seqs), "N|auto", "auto", 1,
     INT32_MAX, .help = "Requests that run at once; the rest wait"},
    {"max-num-batched-tokens", MODEL_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_num_batched_tokens),
     "N|auto", "auto", 1, INT32_MAX, .help = "Tokens in one step; longer prompts are read in pieces"},
    {"gpu-memory-utilization", ALL_COMMANDS, OPTION_REAL, FIELD(engine.gpu_memory_utilization), "SHARE",
     "0.9", 0.001, 1, .help = "The share of the GPU's memory for weights, cache and workspace"},
    {"num-gpu-blocks-override", MODEL_COMMANDS, OPTION_SIZE, FIELD(engine.num_pages), "N", NULL, 1, INT32_MAX,
     .help = "Pages of 64 tokens in the cache, in place of as many as fit"},
    {"enforce-eager", ALL_COMMANDS, OPTION_SWITCH, FIELD(engine.enforce_eager), .help = "Use no CUDA graphs"},
    {"seed", ALL_COMMANDS, OPTION_SEED, FIELD(engine.seed), "N", "0",
     .help = "Decides the seeds of requests that bring none"},

    {"help", ALL_COMMANDS, OPTION_SWITCH, FIELD(help), .help = "Print this help"},
};

const size_t option_count = COUNT_OF(option_table);
