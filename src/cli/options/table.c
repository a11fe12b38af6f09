/* Every option of every command, in the order that help lists them. */
#include "cli/options/table.h"

#include "base/common.h"
#include "cli/options/objects.h"

#define FIELD(member) offsetof(settings, member)
#define IGNORED(option_name, its_kind, ...)                                                                  \
    {                                                                                                        \
        option_name, COMMAND_SERVE, its_kind, .role = ROLE_IGNORED, __VA_ARGS__                              \
    }
#define SELECTOR(option_name)                                                                                \
    {                                                                                                        \
        option_name, COMMAND_SERVE, OPTION_TEXT, .value = "NAME", .role = ROLE_SELECTOR                      \
    }
#define FIXED(option_name, its_kind, only_value, reason, ...)                                                \
    {                                                                                                        \
        option_name, COMMAND_SERVE, its_kind, .fallback = (only_value), .help = (reason),                    \
                                              .role = ROLE_FIXED, __VA_ARGS__                                \
    }

enum {
    MODEL_COMMANDS = COMMAND_SERVE | COMMAND_CHAT,
    ENGINE_COMMANDS = MODEL_COMMANDS | COMMAND_BENCH,
    DEVICE_COMMANDS = ENGINE_COMMANDS | COMMAND_KERNELS | COMMAND_SELFTEST,
    ALL_COMMANDS = DEVICE_COMMANDS | COMMAND_CHECK | COMMAND_MANUAL,
};

static const char one_leader[] = "every replica is served by the first host; --nnodes, --node-rank, "
                                 "--master-addr and --headless add others";
static const char no_adapters[] = "LoRA adapters are not built";
static const char no_tls[] = "TLS is not built; put a proxy in front";

const option option_table[] = {
    {"model", MODEL_COMMANDS, OPTION_TEXT, FIELD(engine.model), "MODEL",
     .help = "The checkpoint's folder, GGUF file or Hub id (org/name, or org/name:QUANT), if it is not given "
             "as the first argument"},
    {"revision", MODEL_COMMANDS, OPTION_TEXT, FIELD(revision), "REVISION",
     .help = "A branch, tag or commit of a Hub id; by default, main"},
    {"download-dir", MODEL_COMMANDS, OPTION_TEXT, FIELD(download_folder), "FOLDER",
     .help = "The cache of Hub models, in place of the standard one"},

    {"host", COMMAND_SERVE, OPTION_TEXT, FIELD(host), "ADDRESS", "127.0.0.1",
     .help = "Where to listen; 0.0.0.0 or :: lets other machines in"},
    {"port", COMMAND_SERVE, OPTION_SIZE, FIELD(port), "N", "8000", 0, 65535,
     .help = "The port; 0 takes any free one"},
    {"served-model-name", COMMAND_SERVE, OPTION_WORDS, FIELD(server.names), "NAME...",
     .help = "The model's names in the API; by default, MODEL as it was typed"},
    {"api-key", COMMAND_SERVE, OPTION_WORDS, FIELD(server.api_keys), "KEY...", .variable = "VLLM_API_KEY",
     .help = "Requests must bring one of these; by default, VLLM_API_KEY if it is set"},
    {"allowed-origins", COMMAND_SERVE, OPTION_JSON_WORDS, FIELD(server.allowed_origins), "ORIGIN...",
     .help = "Web pages that may call the server, as words or a JSON array; by default, all"},
    {"allowed-media-domains", COMMAND_SERVE, OPTION_JSON_WORDS, FIELD(server.media_domains), "HOST...",
     .help = "Hosts that images may be fetched from; by default, none"},
    {"limit-mm-per-prompt", COMMAND_SERVE, OPTION_OBJECT, .value = "JSON", .read_object = read_media_limits,
     .help = "The most images in one request, as {\"image\": N}; by default, as many as fit"},
    {"max-num-queued-seqs", COMMAND_SERVE, OPTION_SIZE, FIELD(server.max_queued), "N", "16384", 1, INT32_MAX,
     .help = "Answer 429 while this many sequences wait to run"},
    {"max-connections", COMMAND_SERVE, OPTION_SIZE, FIELD(server.max_connections), "N", "32768", 1, INT32_MAX,
     .help = "Answer 429 while this many connections have a request under way"},
    {"max-request-gb", COMMAND_SERVE, OPTION_REAL, FIELD(server.max_request_gib), "GIB", "4", 0.001, 1e6,
     .help = "Once all unanswered requests together pass this size, answer 429 to the largest that is still "
             "arriving"},
    {"shutdown-timeout", COMMAND_SERVE, OPTION_SIZE, FIELD(server.shutdown_timeout), "SECONDS", "25", 0,
     INT32_MAX, .help = "How long requests get to finish after SIGTERM"},
    {"step-timeout", COMMAND_SERVE, OPTION_SIZE, FIELD(server.step_timeout), "SECONDS", NULL, 1, INT32_MAX,
     .help = "Fail and exit when one step takes longer; by default, 300 on a GPU, 20 on several, and no "
             "limit on the CPU"},
    {"disable-uvicorn-access-log", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.disable_access_log),
     .help = "Do not log a line for each request"},
    {"enable-prompt-tokens-details", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.enable_prompt_tokens_details),
     .help = "Tell of cached tokens in OpenAI's usage"},
    {"enable-tokenizer-info-endpoint", COMMAND_SERVE, OPTION_SWITCH,
     FIELD(server.enable_tokenizer_info_endpoint), .help = "Serve /tokenizer_info"},
    {"skip-tokenizer-init", COMMAND_SERVE, OPTION_SWITCH, FIELD(engine.skip_tokenizer),
     .help = "Read no tokenizer, and serve token ids only"},

    {"chat-template", MODEL_COMMANDS, OPTION_TEXT, FIELD(chat.template), "TEMPLATE",
     .help = "A file's path, or Jinja itself, in place of the checkpoint's template"},
    {"default-chat-template-kwargs", MODEL_COMMANDS, OPTION_OBJECT, FIELD(chat.template_kwargs), "JSON",
     .help = "Variables that the template gets unless a request sets them"},
    {"chat-template-content-format", COMMAND_SERVE, OPTION_CHOICE, FIELD(chat.content_format),
     "auto|string|openai", "auto",
     .help = "string joins a message's text parts, and openai keeps them apart"},
    {"reasoning-parser", COMMAND_SERVE, OPTION_TEXT, FIELD(chat.reasoning_parser), "NAME",
     .help = "Splits reasoning from content: vLLM's name for it, or none; by default, the model's own"},
    {"tool-call-parser", COMMAND_SERVE, OPTION_TEXT, FIELD(chat.tool_call_parser), "NAME",
     .help = "Splits tool calls from content: vLLM's name for it, or none; by default, the model's own"},

    {"system-prompt", COMMAND_CHAT, OPTION_TEXT, FIELD(system_prompt), "TEXT",
     .help = "Opens the conversation"},
    {"reasoning-effort", COMMAND_CHAT, OPTION_TEXT, FIELD(reasoning_effort), "EFFORT",
     .help = "Passed to the chat template, which may know low and high"},
    {"temperature", COMMAND_CHAT, OPTION_REAL, FIELD(temperature), "T", NULL, 0, 100,
     .help = "0 takes the most likely token; by default, the checkpoint's"},

    {"workloads", COMMAND_BENCH, OPTION_WORDS, FIELD(workloads), "WORKLOAD...",
     .help = "By default deep, wide-decode, wide-prefill, dsa-decode and dsa-prefill; the manual lists the "
             "others, such as toy-decode for a CPU"},
    {"json", COMMAND_BENCH, OPTION_SWITCH, FIELD(json), .help = "Print the results as JSON"},

    {"url", COMMAND_CHECK, OPTION_TEXT, FIELD(check.target.url), "URL",
     .help = "The server, if it is not given as the first argument"},
    {"model", COMMAND_CHECK, OPTION_TEXT, FIELD(check.target.model), "NAME",
     .help = "By default, the first that the server lists"},
    {"api-key", COMMAND_CHECK, OPTION_TEXT, FIELD(check.target.api_key), "KEY", .help = "Sent to URL only"},
    {"against", COMMAND_CHECK, OPTION_TEXT, FIELD(check.rival.url), "URL2",
     .help = "Also probe this server, and report where the two part"},
    {"against-model", COMMAND_CHECK, OPTION_TEXT, FIELD(check.rival.model), "NAME",
     .help = "By default, the first that URL2 lists"},
    {"against-api-key", COMMAND_CHECK, OPTION_TEXT, FIELD(check.rival.api_key), "KEY",
     .help = "Sent to URL2 only"},
    {"tolerance", COMMAND_CHECK, OPTION_REAL, FIELD(check.tolerance), "GAP", "0.5", 0, 100,
     .help = "How far apart a token's log-probabilities may be, on average over its alternatives"},
    {"selection-limit", COMMAND_CHECK, OPTION_SIZE, FIELD(check.selection_limit), "N", NULL, 1, 1 << 17,
     .help = "Tokens that the model's attention selects; by default, what the server says, or else 2048"},
    {"max-tokens", COMMAND_CHECK, OPTION_SIZE, FIELD(check.max_tokens), "N", "16K", 1, INT32_MAX,
     .help = "Of each answer, with its reasoning"},
    {"timeout", COMMAND_CHECK, OPTION_SIZE, FIELD(check.timeout_s), "SECONDS", "1800", 1, 1 << 20,
     .help = "How long to wait for each answer"},

    {"format", COMMAND_MANUAL, OPTION_CHOICE, FIELD(manual_format), "man|markdown|bash|zsh|fish",
     .help = "What to print, if it is not given as the first argument"},

    {"arch", COMMAND_KERNELS | COMMAND_PLAN, OPTION_TEXT, FIELD(arch), "ARCH",
     .help = "Answer for a GPU that is not present, such as sm_121 or gfx942"},
    {"gpu-memory", COMMAND_PLAN, OPTION_REAL, FIELD(gpu_gib), "GIB", NULL, 0.001, 1e6,
     .help = "Plan for a GPU with this much memory, which is sm_90 unless --arch says otherwise"},
    {"host-memory", COMMAND_PLAN, OPTION_REAL, FIELD(host_gib), "GIB", NULL, 0.001, 1e6,
     .help = "Plan for a host with this much memory, and no GPU unless --gpu-memory gives one"},

    {"device", DEVICE_COMMANDS, OPTION_CHOICE, FIELD(engine.device), "auto|cpu|cuda|rocm", "auto",
     .help = "auto takes the GPU, if there is one"},
    {"dtype", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.dtype), "auto|bfloat16|float32", "auto",
     .help = "Of activations; auto is bfloat16, and float32 is for the CPU"},
    {"kv-cache-dtype", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.cache_dtype),
     "auto|fp8/fp8_e4m3|bfloat16", "auto", .help = "Of the cache's pages; auto is the activations' type"},
    {"quantization", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.quantization),
     "auto/modelopt/modelopt_fp4/compressed-tensors/gguf|fp8", "auto", .alias = "q",
     .help =
         "fp8 converts the large 16-bit matrices as they load; the others keep each weight as it is stored"},
    {"load-format", MODEL_COMMANDS, OPTION_CHOICE, FIELD(engine.load_format), "auto/gguf|safetensors|dummy",
     "auto", .help = "dummy makes random weights, and reads none"},
    {"max-model-len", ENGINE_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_model_len), "N|auto", "auto", 1,
     INT32_MAX, .help = "Tokens of prompt and output in one request; auto is as many as fit"},
    {"max-num-seqs", MODEL_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_num_seqs), "N|auto", "auto", 1,
     INT32_MAX, .help = "Requests that run at once; the rest wait"},
    {"max-num-batched-tokens", MODEL_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_num_batched_tokens),
     "N|auto", "auto", 1, INT32_MAX, .help = "Tokens in one step; longer prompts are read in pieces"},
    {"gpu-memory-utilization", ENGINE_COMMANDS, OPTION_REAL, FIELD(engine.gpu_memory_utilization), "SHARE",
     "0.9", 0.001, 1, .help = "The share of the GPU's memory for weights, cache and workspace"},
    {"cpu-offload-gb", ENGINE_COMMANDS, OPTION_REAL, FIELD(offload_gib), "GIB", NULL, 0, 1e6,
     .help = "The most host memory for experts that the GPU has no room for; by default, nine tenths of what "
             "is free"},
    {"host-experts", ENGINE_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.host_experts), "N|auto", "auto", 1,
     INT32_MAX, .help = "How many of each layer's experts are in host memory; auto is those that do not fit"},
    {"missed-experts", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.missed_experts), "auto|cpu|gpu", "auto",
     .help = "Where a small batch runs experts that are in host memory; auto shares them by measured speed"},
    {"num-gpu-blocks-override", MODEL_COMMANDS, OPTION_SIZE, FIELD(engine.num_pages), "N", NULL, 1, INT32_MAX,
     .help = "Pages of 64 tokens in the cache, in place of as many as fit"},
    {"enable-prefix-caching", MODEL_COMMANDS, OPTION_INVERSE_SWITCH, FIELD(engine.disable_prefix_caching),
     .help = "Reuse what earlier requests computed; on unless --no-enable-prefix-caching is given"},
    {"language-model-only", MODEL_COMMANDS, OPTION_SWITCH, FIELD(engine.language_model_only),
     .help = "Leave out the vision tower, and refuse images"},
    {"kv-transfer-config", COMMAND_SERVE, OPTION_OBJECT, .value = "JSON", .read_object = read_transfer_config,
     .help = "With NixlConnector and a kv_role, hands prompts' state to other servers or takes it; with "
             "OffloadingConnector, keeps cached prefixes in host memory"},
    {"speculative-config", MODEL_COMMANDS, OPTION_OBJECT, .value = "JSON",
     .read_object = read_speculative_config,
     .help =
         "With method mtp, drafts up to num_speculative_tokens in a step; adaptive false fixes the length"},
    {"kernels", DEVICE_COMMANDS, OPTION_TEXT, FIELD(engine.kernels), "OPERATION=NAME,...",
     .help = "Forces kernels, or tiers such as portable; a bare NAME counts for each operation that has it"},
    {"enforce-eager", ENGINE_COMMANDS, OPTION_SWITCH, FIELD(engine.enforce_eager),
     .help = "Use no CUDA graphs"},
    {"deterministic", ENGINE_COMMANDS, OPTION_SWITCH, FIELD(engine.deterministic),
     .variable = "VLLM_BATCH_INVARIANT",
     .help = "A seeded request gives the same bits whatever else runs; VLLM_BATCH_INVARIANT=1 says the same"},
    {"seed", ENGINE_COMMANDS, OPTION_SEED, FIELD(engine.seed), "N", "0",
     .help = "Decides the seeds of requests that bring none"},

    {"tensor-parallel-size", MODEL_COMMANDS, OPTION_SIZE, FIELD(cluster.group_size), "N", "1", 1, MAX_RANKS,
     .alias = "tp", .help = "GPUs that each layer is split over"},
    {"data-parallel-size", MODEL_COMMANDS, OPTION_SIZE, FIELD(cluster.n_groups), "N", "1", 1, MAX_RANKS,
     .alias = "dp", .help = "Groups of that many, each with requests and a cache of its own"},
    {"enable-expert-parallel", MODEL_COMMANDS, OPTION_SWITCH, FIELD(cluster.spreads_experts), .alias = "ep",
     .help = "Deal the experts out whole, over the GPUs of all groups"},
    {"disable-custom-all-reduce", MODEL_COMMANDS, OPTION_SWITCH, FIELD(cluster.disables_one_shot),
     .help = "Leave small sums to NCCL too"},
    {"rank-devices", MODEL_COMMANDS, OPTION_TEXT, FIELD(cluster.devices), "N,N...",
     .help = "The visible GPU of each of this host's ranks; for tests, several may share one"},
    {"nnodes", COMMAND_SERVE, OPTION_SIZE, FIELD(cluster.n_hosts), "N", "1", 1, MAX_RANKS,
     .help = "Hosts, which take equal runs of the ranks"},
    {"node-rank", COMMAND_SERVE, OPTION_SIZE, FIELD(cluster.host), "N", "0", 0, MAX_RANKS - 1,
     .help = "Which of them this is"},
    {"master-addr", COMMAND_SERVE, OPTION_TEXT, FIELD(cluster.leader_address), "ADDRESS", "127.0.0.1",
     .help = "Where the first host waits for the others"},
    {"master-port", COMMAND_SERVE, OPTION_SIZE, FIELD(cluster.leader_port), "N", "29501", 1, 65535,
     .help = "And on which port"},
    {"headless", COMMAND_SERVE, OPTION_SWITCH, FIELD(cluster.is_headless),
     .help = "Serve no HTTP, as every host but the first must"},

    {"config", ALL_COMMANDS, OPTION_TEXT, FIELD(config_file), "FILE",
     .help = "A YAML file with options' names as keys; the command line overrides it"},
    {"help", ALL_COMMANDS, OPTION_SWITCH, FIELD(help), .alias = "h", .help = "Print this help"},

    IGNORED("trust-remote-code", OPTION_SWITCH),
    IGNORED("compilation-config", OPTION_OBJECT, .value = "JSON", .alias = "cc"),
    IGNORED("block-size", OPTION_SIZE, .value = "N", .min = 1, .max = INT32_MAX),
    IGNORED("tokenizer-mode", OPTION_CHOICE, .value = "auto|hf|glm5_next"),
    IGNORED("enable-flashinfer-autotune", OPTION_SWITCH),
    IGNORED("disable-hybrid-kv-cache-manager", OPTION_SWITCH),
    IGNORED("enable-chunked-prefill", OPTION_SWITCH),
    IGNORED("async-scheduling", OPTION_SWITCH),
    IGNORED("max-cudagraph-capture-size", OPTION_TEXT, .value = "N"),
    IGNORED("distributed-executor-backend", OPTION_TEXT, .value = "NAME"),
    IGNORED("disable-log-stats", OPTION_SWITCH),
    SELECTOR("attention-backend"),
    SELECTOR("linear-backend"),
    SELECTOR("moe-backend"),
    SELECTOR("sparse-indexer-topk-backend"),

    FIXED("enable-auto-tool-choice", OPTION_SWITCH, "true", "--tool-call-parser none turns tool calls off"),
    FIXED("pipeline-parallel-size", OPTION_TEXT, "1",
          "pipeline parallelism is not built; -tp and -dp span hosts", .value = "N", .alias = "pp"),
    FIXED("data-parallel-size-local", OPTION_TEXT, NULL, one_leader, .value = "N", .alias = "dpl"),
    FIXED("data-parallel-start-rank", OPTION_TEXT, "0", one_leader, .value = "N", .alias = "dpr"),
    FIXED("data-parallel-rank", OPTION_TEXT, NULL, one_leader, .value = "N", .alias = "dpn"),
    FIXED("data-parallel-address", OPTION_TEXT, NULL, one_leader, .value = "ADDRESS", .alias = "dpa"),
    FIXED("data-parallel-rpc-port", OPTION_TEXT, NULL, one_leader, .value = "N", .alias = "dpp"),
    FIXED("data-parallel-backend", OPTION_TEXT, "mp", one_leader, .value = "NAME", .alias = "dpb"),
    FIXED("data-parallel-hybrid-lb", OPTION_SWITCH, "false", one_leader),
    FIXED("data-parallel-external-lb", OPTION_SWITCH, "false", one_leader),
    FIXED("kv-events-config", OPTION_OBJECT, NULL, "no cache events are published", .value = "JSON"),
    FIXED("enable-lora", OPTION_SWITCH, "false", no_adapters),
    FIXED("lora-modules", OPTION_WORDS, NULL, no_adapters, .value = "MODULE..."),
    FIXED("tokenizer", OPTION_TEXT, NULL, "the tokenizer is always the checkpoint's own", .value = "NAME"),
    FIXED("ssl-certfile", OPTION_TEXT, NULL, no_tls, .value = "FILE"),
    FIXED("ssl-keyfile", OPTION_TEXT, NULL, no_tls, .value = "FILE"),
};

const size_t option_count = COUNT_OF(option_table);
