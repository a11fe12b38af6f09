/* The options that glim honours, in the order that help lists them. vllm_flags.c has the rest of vLLM's. */
#include "cli/options/table.h"

#include "base/common.h"
#include "cli/options/objects.h"

#define FIELD(member) offsetof(settings, member)
#define HEADING(title)                                                                                       \
    {                                                                                                        \
        "", .help = (title), .role = ROLE_HEADING                                                            \
    }

enum {
    MODEL_COMMANDS = COMMAND_SERVE | COMMAND_CHAT,
    ENGINE_COMMANDS = MODEL_COMMANDS | COMMAND_BENCH,
    LAYOUT_COMMANDS = MODEL_COMMANDS | COMMAND_SELFTEST,
    HOSTS_COMMANDS = COMMAND_SERVE | COMMAND_SELFTEST,
    DEVICE_COMMANDS = ENGINE_COMMANDS | COMMAND_KERNELS | COMMAND_SELFTEST,
    ALL_COMMANDS = DEVICE_COMMANDS | COMMAND_CHECK | COMMAND_MANUAL,
};

const option option_table[] = {
    HEADING("Model"),
    {"model", MODEL_COMMANDS, OPTION_TEXT, FIELD(engine.model), "MODEL",
     .help = "The checkpoint's folder, GGUF file or Hub id (org/name, or org/name:QUANT), if it is not the "
             "first argument"},
    {"revision", MODEL_COMMANDS, OPTION_TEXT, FIELD(revision), "REVISION",
     .help = "The branch, tag or commit to download for a Hub id. The default is main"},
    {"hf-token", MODEL_COMMANDS, OPTION_OPTIONAL_TEXT, FIELD(hub_token), "[TOKEN]",
     .help =
         "The token for Hub downloads. The default is HF_TOKEN, or else the one that `hf auth login` saved"},
    {"download-dir", MODEL_COMMANDS, OPTION_TEXT, FIELD(download_folder), "FOLDER",
     .help = "Keep Hub downloads here, and not in Hugging Face's standard cache"},
    {"tokenizer", MODEL_COMMANDS, OPTION_TEXT, FIELD(engine.tokenizer), "TOKENIZER",
     .help = "Take the tokenizer and the chat template from this folder or Hub id, and not from the model"},
    {"tokenizer-revision", MODEL_COMMANDS, OPTION_TEXT, FIELD(tokenizer_revision), "REVISION",
     .help = "The branch, tag or commit to download the tokenizer from"},
    {"hf-overrides", MODEL_COMMANDS, OPTION_OBJECT, FIELD(engine.hf_overrides), "JSON",
     .help = "Keys that replace those of config.json, such as {\"index_topk\": 4096}"},
    {"mm-processor-kwargs", MODEL_COMMANDS, OPTION_OBJECT, .value = "JSON",
     .read_object = option_read_mm_processor_kwargs,
     .help = "The sizes to which images are scaled, as {\"min_image_tokens\": N, \"max_image_tokens\": N}"},
    {"load-format", MODEL_COMMANDS, OPTION_CHOICE, FIELD(engine.load_format),
     "auto/hf/gguf/runai_streamer|safetensors/fastsafetensors/instanttensor/b12x|dummy", "auto",
     .help = "dummy reads no weights and uses random ones, for benchmarks"},
    {"dtype", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.dtype), "auto|bfloat16|float32/float", "auto",
     .help = "The type of activations. auto is bfloat16, and float32 runs only on the CPU"},
    {"quantization", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.quantization),
     "auto/modelopt/modelopt_fp4/modelopt_mixed/compressed-tensors/gguf/quark/gptq/gptq_marlin/awq/"
     "awq_marlin/auto_awq/auto_gptq/moe_wna16/auto-round/inc/w4afp8/mxfp4/modelopt_mxfp8|fp8/fp8_per_block/"
     "fp8_per_channel/fp8_per_tensor",
     "auto", .alias = "q",
     .help = "fp8, in any spelling, converts the large 16-bit matrices to block FP8 as they load; the others "
             "keep each weight as it is stored"},
    {"language-model-only", MODEL_COMMANDS, OPTION_SWITCH, FIELD(engine.language_model_only),
     .help = "Do not load the vision encoder"},
    {"skip-tokenizer-init", COMMAND_SERVE, OPTION_SWITCH, FIELD(engine.skip_tokenizer),
     .help = "Load no tokenizer, so that requests and replies have token ids only"},

    HEADING("HTTP server"),
    {"host", COMMAND_SERVE, OPTION_TEXT, FIELD(host), "ADDRESS", "127.0.0.1", .variable = "GLIM_HOST",
     .help = "The address to listen on. Use 0.0.0.0 or :: to let other machines connect. GLIM_HOST does the "
             "same"},
    {"port", COMMAND_SERVE, OPTION_SIZE, FIELD(port), "N", "8000", 0, 65535,
     .help = "The port to listen on. 0 picks a free one"},
    {"served-model-name", COMMAND_SERVE, OPTION_WORDS, FIELD(server.names), "NAME...",
     .help = "The model's names in the API. The default is MODEL as it was typed"},
    {"api-key", COMMAND_SERVE, OPTION_WORDS, FIELD(server.api_keys), "KEY...", .variable = "VLLM_API_KEY",
     .restricts_access = true,
     .help = "Require one of these keys in each request. The default is VLLM_API_KEY, if that is set"},
    {"allowed-origins", COMMAND_SERVE, OPTION_JSON_WORDS, FIELD(server.allowed_origins), "ORIGIN...",
     .restricts_access = true,
     .help = "The web origins, including proxies, that may call the server, as words or a JSON array. The "
             "default is none, or all if there is an API key"},
    {"allowed-media-domains", COMMAND_SERVE, OPTION_JSON_WORDS, FIELD(server.media_domains), "HOST...",
     .help = "The hosts from which image URLs may be fetched. The default is none"},
    {"root-path", COMMAND_SERVE, OPTION_TEXT, FIELD(server.root_path), "PATH",
     .help = "Also serve every route under this prefix, for a proxy that routes by path"},
    {"sse-keep-alive-interval", COMMAND_SERVE, OPTION_SIZE, FIELD(server.keep_alive_seconds), "SECONDS", "15",
     0, INT32_MAX, .help = "Send a keep-alive on a stream that has been silent for this long. 0 sends none"},
    {"enable-prompt-tokens-details", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.enable_prompt_tokens_details),
     .help = "Report the number of cached prompt tokens in OpenAI's usage"},
    {"enable-tokenizer-info-endpoint", COMMAND_SERVE, OPTION_SWITCH,
     FIELD(server.enable_tokenizer_info_endpoint), .help = "Serve /tokenizer_info"},

    HEADING("TLS"),
    {"ssl-certfile", COMMAND_SERVE, OPTION_TEXT, FIELD(server.tls.certificate_file), "FILE",
     .restricts_access = true, .help = "Serve HTTPS with the certificate chain in this PEM file"},
    {"ssl-keyfile", COMMAND_SERVE, OPTION_TEXT, FIELD(server.tls.key_file), "FILE", .restricts_access = true,
     .help = "The PEM file with the certificate's private key, if that is not in --ssl-certfile"},
    {"ssl-cert-reqs", COMMAND_SERVE, OPTION_CHOICE, FIELD(server.tls.client_certificates), "0|1|2", "0",
     .help = "1 verifies a client's certificate if it has one, and 2 requires one"},
    {"ssl-ca-certs", COMMAND_SERVE, OPTION_TEXT, FIELD(server.tls.authorities_file), "FILE",
     .help = "The PEM file with the authorities that clients' certificates must come from"},
    {"ssl-ciphers", COMMAND_SERVE, OPTION_TEXT, FIELD(server.tls.ciphers), "LIST",
     .help = "The cipher suites for TLS 1.2, in OpenSSL's syntax"},

    HEADING("Logs and traces"),
    {"logging-config", COMMAND_SERVE, OPTION_OBJECT, .value = "JSON",
     .read_object = option_read_logging_config,
     .help =
         "With {\"formatter\": \"json\"}, each line of the log is a JSON object. It also takes log_level"},
    {"log-level", ENGINE_COMMANDS, OPTION_TEXT, FIELD(log_level), "LEVEL",
     .help = "DEBUG, INFO, WARNING or ERROR. The default is VLLM_LOGGING_LEVEL, or else INFO"},
    {"disable-uvicorn-access-log", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.disable_access_log),
     .help = "Do not log a line for each request"},
    {"disable-access-log-for-endpoints", COMMAND_SERVE, OPTION_TEXT, FIELD(server.unlogged_paths), "PATH,...",
     .help = "Do not log the requests for these paths, such as /health,/metrics"},
    {"disable-log-stats", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.disable_log_stats),
     .help = "Do not log the periodic line with throughput, the queue and cache use"},
    {"log-stats-interval", COMMAND_SERVE, OPTION_REAL, FIELD(server.log_stats_seconds), "SECONDS", "10", 0.01,
     1e6, .variable = "VLLM_LOG_STATS_INTERVAL",
     .help = "How often to log that line. VLLM_LOG_STATS_INTERVAL does the same"},
    {"enable-request-id-headers", COMMAND_SERVE, OPTION_INVERSE_SWITCH,
     FIELD(server.disable_request_id_headers),
     .help = "Send each request's id back in X-Request-Id. This is on unless you give "
             "--no-enable-request-id-headers"},
    {"otlp-traces-endpoint", COMMAND_SERVE, OPTION_TEXT, FIELD(server.otlp_traces_endpoint), "URL",
     .help = "Send a span for each request to this OpenTelemetry collector, by gRPC unless "
             "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is http/protobuf"},

    HEADING("Request limits and timeouts"),
    {"limit-mm-per-prompt", COMMAND_SERVE, OPTION_OBJECT, .value = "JSON",
     .read_object = option_read_mm_limits,
     .help = "The maximum number of images in a request, as {\"image\": N}. The default is as many as fit"},
    {"max-num-queued-seqs", COMMAND_SERVE, OPTION_SIZE, FIELD(server.max_queued), "N", "16384", 1, INT32_MAX,
     .help = "Answer 429 while this many sequences are waiting to run or being prepared"},
    {"max-connections", COMMAND_SERVE, OPTION_SIZE, FIELD(server.max_connections), "N", "32768", 1, INT32_MAX,
     .help = "Answer 429 while this many connections have a request in progress"},
    {"max-request-gb", COMMAND_SERVE, OPTION_GIB, FIELD(server.max_request_gib), "GIB", NULL, 0.001, 1e6,
     .help = "The host memory for all requests together, including their images, grammars and replies. The "
             "default is 4, or half of the available memory if that is less"},
    {"shutdown-timeout", COMMAND_SERVE, OPTION_SIZE, FIELD(server.shutdown_timeout), "SECONDS", "25", 0,
     INT32_MAX, .help = "How long running requests may take to finish after SIGTERM"},
    {"step-timeout", COMMAND_SERVE, OPTION_SIZE, FIELD(server.step_timeout), "SECONDS", NULL, 1, INT32_MAX,
     .help = "Exit with an error if one step takes longer than this. The default is 300 on one GPU, 20 on "
             "several, and no limit on the CPU"},

    HEADING("Sampling and replies"),
    {"generation-config", MODEL_COMMANDS, OPTION_TEXT, FIELD(engine.generation_config), "auto|vllm|FOLDER",
     .help = "Where the sampling defaults come from. auto, the default, is the checkpoint's "
             "generation_config.json, a folder gives another, and vllm uses none"},
    {"override-generation-config", MODEL_COMMANDS, OPTION_OBJECT, .value = "JSON",
     .read_object = option_read_generation_overrides,
     .help = "Sampling defaults that replace those, such as {\"temperature\": 0.6}. max_new_tokens limits "
             "every request's output"},
    {"max-logprobs", COMMAND_SERVE, OPTION_SIZE, FIELD(server.max_logprobs), "N", "20", 0, GLIM_MAX_LOGPROBS,
     .help = "The most alternatives that a request may ask for at each token, up to 20. logprob_token_ids "
             "can score any others"},
    {"return-tokens-as-token-ids", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.return_tokens_as_token_ids),
     .help = "Write tokens as token_id:N in log-probabilities, unless a request says otherwise"},
    {"enable-force-include-usage", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.enable_force_include_usage),
     .help = "Report usage in every event of OpenAI's streams, whatever stream_options says"},

    HEADING("Chat"),
    {"chat-template", MODEL_COMMANDS, OPTION_TEXT, FIELD(chat.template), "TEMPLATE",
     .help = "Use this Jinja template, given as a path or as text, instead of the checkpoint's"},
    {"default-chat-template-kwargs", MODEL_COMMANDS, OPTION_OBJECT, FIELD(chat.template_kwargs), "JSON",
     .help = "Variables to pass to the chat template unless a request sets them"},
    {"chat-template-content-format", COMMAND_SERVE, OPTION_CHOICE, FIELD(chat.content_format),
     "auto|string|openai", "auto",
     .help =
         "How the template gets a message's text parts: string joins them, and openai keeps them as a list"},
    {"reasoning-parser", COMMAND_SERVE, OPTION_TEXT, FIELD(chat.reasoning_parser), "NAME",
     .help = "vLLM's name for the parser that separates reasoning from content, or none. The default is the "
             "model's own"},
    {"tool-call-parser", COMMAND_SERVE, OPTION_TEXT, FIELD(chat.tool_call_parser), "NAME",
     .help = "vLLM's name for the parser of tool calls, or none. The default is the model's own"},
    {"exclude-tools-when-tool-choice-none", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.excludes_unused_tools),
     .help = "Leave the tools out of the prompt when tool_choice is none. Such a turn then misses the prefix "
             "cache"},
    {"url", COMMAND_CHAT, OPTION_TEXT, FIELD(chat_url), "URL",
     .help = "Talk to this OpenAI-compatible server, and load no model. MODEL is then the name to ask for, "
             "by default the first that the server lists"},
    {"api-key", COMMAND_CHAT, OPTION_TEXT, FIELD(chat_api_key), "KEY", .variable = "GLIM_API_KEY",
     .help = "The API key for URL. It is sent nowhere else. The default is GLIM_API_KEY, if that is set"},
    {"history", COMMAND_CHAT, OPTION_INVERSE_SWITCH, FIELD(disable_history),
     .help = "Save typed messages for the next session, in ~/.local/state/glim/chat_history. This is on "
             "unless you give --no-history"},
    {"system-prompt", COMMAND_CHAT, OPTION_TEXT, FIELD(system_prompt), "TEXT",
     .help = "A system message to begin the conversation with"},
    {"reasoning-effort", COMMAND_CHAT, OPTION_TEXT, FIELD(reasoning_effort), "EFFORT",
     .help = "How much the model reasons, such as low or high, if its chat template has such a setting"},
    {"temperature", COMMAND_CHAT, OPTION_REAL, FIELD(temperature), "T", NULL, 0, 100,
     .help = "The sampling temperature, where 0 always picks the most likely token. The default is the "
             "checkpoint's"},

    HEADING("Scheduling"),
    {"max-model-len", ENGINE_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_model_len), "N|auto", "auto", 1,
     INT32_MAX,
     .help = "The maximum tokens of prompt and output in one request. auto is as many as fit in memory"},
    {"max-num-seqs", MODEL_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_num_seqs), "N|auto", "auto", 1,
     INT32_MAX, .help = "The maximum number of sequences that run at once. Others wait in the queue"},
    {"max-num-batched-tokens", MODEL_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.max_num_batched_tokens),
     "N|auto", "auto", 1, INT32_MAX,
     .help = "The maximum tokens in one step. A longer prompt is prefilled in chunks"},
    {"scheduling-policy", COMMAND_SERVE, OPTION_CHOICE, FIELD(engine.scheduling_policy), "fcfs|priority",
     "fcfs",
     .help = "priority serves requests with a lower priority number first, and fcfs ignores that field"},
    {"target-step-ms", COMMAND_SERVE, OPTION_REAL, FIELD(engine.target_step_ms), "MS", "0", -1, 1e6,
     .help = "While requests decode, prefill is cut into steps of about this long. 0 chooses 80 on a GPU and "
             "8 on the CPU, and -1 sets no limit"},
    {"speculative-config", MODEL_COMMANDS, OPTION_OBJECT, .value = "JSON", .alias = "sc",
     .read_object = option_read_speculative_config,
     .help = "Speculative decoding, such as {\"method\": \"mtp\", \"num_speculative_tokens\": 3}. The other "
             "methods are ngram (prompt lookup), and dflash and dspark, which need a \"model\""},
    {"spec-method", MODEL_COMMANDS, OPTION_TEXT, .value = "METHOD", .stands_for = "speculative-config.method",
     .help = "Sets method in --speculative-config"},
    {"spec-model", MODEL_COMMANDS, OPTION_TEXT, .value = "MODEL", .stands_for = "speculative-config.model",
     .help = "Sets model in --speculative-config"},
    {"spec-tokens", MODEL_COMMANDS, OPTION_TEXT, .value = "N",
     .stands_for = "speculative-config.num_speculative_tokens",
     .help = "Sets num_speculative_tokens in --speculative-config"},

    HEADING("KV cache and memory"),
    {"gpu-memory-utilization", ENGINE_COMMANDS, OPTION_REAL, FIELD(engine.gpu_memory_utilization), "SHARE",
     "0.9", 0.001, 1, .help = "The fraction of the GPU's memory to use for weights, KV cache and workspace"},
    {"device-memory-utilization", ENGINE_COMMANDS, OPTION_TEXT, .value = "SHARE",
     .stands_for = "gpu-memory-utilization", .help = "Another name for --gpu-memory-utilization"},
    {"kv-cache-memory-bytes", MODEL_COMMANDS, OPTION_BYTES, FIELD(engine.kv_cache_bytes), "BYTES", NULL, 1,
     0x1p50,
     .help = "The memory on each GPU for the KV cache, the recurrent state and its snapshots, such as 12G. "
             "--gpu-memory-utilization then has no effect"},
    {"kv-cache-dtype", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.cache_dtype),
     "auto|fp8/fp8_e4m3/fp8_ds_mla|bfloat16", "auto",
     .help = "The type of the KV cache. auto is that of the activations"},
    {"num-gpu-blocks-override", MODEL_COMMANDS, OPTION_SIZE, FIELD(engine.num_pages), "N", NULL, 1, INT32_MAX,
     .help = "The size of the KV cache, in blocks of 64 tokens. The default is as many as fit"},
    {"enable-prefix-caching", MODEL_COMMANDS, OPTION_INVERSE_SWITCH, FIELD(engine.disable_prefix_caching),
     .help = "Reuse the KV cache of prompts that begin alike. This is on unless you give "
             "--no-enable-prefix-caching"},
    {"kv-offloading-size", ENGINE_COMMANDS, OPTION_GIB, FIELD(kv_offloading_gib), "GIB", NULL, 0, 1e6,
     .help = "Host memory for cached prefixes, for all the ranks of one data-parallel replica. By default a "
             "host's ranks take up to "
             "40% of what is free, and 0 turns it off"},
    {"kv-transfer-config", COMMAND_SERVE, OPTION_OBJECT, .value = "JSON",
     .read_object = option_read_kv_transfer_config,
     .help = "With NixlConnector and a kv_role, send the KV cache from a prefill server to a decode server. "
             "With OffloadingConnector, keep cached prefixes in host memory and on disk"},
    {"kv-events-config", COMMAND_SERVE, OPTION_OBJECT, .value = "JSON",
     .read_object = option_read_kv_events_config,
     .help = "With enable_kv_cache_events, tell a router over ZeroMQ which prefixes are cached. The events "
             "contain "
             "prompts, so the default endpoint is port 5557 on loopback"},
    {"server-dev-mode", COMMAND_SERVE, OPTION_SWITCH, FIELD(server.is_dev_mode),
     .variable = "VLLM_SERVER_DEV_MODE",
     .help = "Let clients call /reset_prefix_cache. VLLM_SERVER_DEV_MODE=1 does the same"},

    HEADING("Experts in host memory"),
    {"cpu-offload-gb", ENGINE_COMMANDS, OPTION_GIB, FIELD(offload_gib), "GIB", NULL, 0, 1e6,
     .help = "The maximum host memory, for each GPU, for the experts that do not fit on it. The default is "
             "90% of what is "
             "free"},
    {"host-experts", ENGINE_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(engine.host_experts), "N|auto", "auto", 1,
     INT32_MAX,
     .help =
         "How many of each layer's experts to keep in host memory. auto is those that do not fit on the GPU"},
    {"missed-experts", ENGINE_COMMANDS, OPTION_CHOICE, FIELD(engine.missed_experts), "auto|cpu|gpu", "auto",
     .help = "Where a small batch runs the experts that are in host memory. auto divides them between the "
             "CPU and the GPU by measured speed"},

    HEADING("Several GPUs and hosts"),
    {"tensor-parallel-size", LAYOUT_COMMANDS, OPTION_SIZE, FIELD(cluster.tp_size), "N", "1", 1, MAX_RANKS,
     .alias = "tp", .help = "The number of GPUs that each layer is split across"},
    {"pipeline-parallel-size", LAYOUT_COMMANDS, OPTION_SIZE, FIELD(cluster.pp_size), "N", "1", 1, MAX_RANKS,
     .alias = "pp", .help = "The number of stages that the layers are divided among, each on its own GPUs"},
    {"data-parallel-size", LAYOUT_COMMANDS, OPTION_SIZE, FIELD(cluster.dp_size), "N", "1", 1, MAX_RANKS,
     .alias = "dp",
     .help = "The number of replicas, each with its own tensor-parallel GPUs, requests and KV cache"},
    {"decode-context-parallel-size", LAYOUT_COMMANDS, OPTION_SIZE, FIELD(cluster.dcp_size), "N", "1", 1,
     MAX_RANKS, .alias = "dcp",
     .help = "The number of tensor-parallel GPUs that divide the KV cache among them, instead of each "
             "holding all of it. It must divide -tp"},
    {"enable-expert-parallel", LAYOUT_COMMANDS, OPTION_SWITCH, FIELD(cluster.expert_parallel), .alias = "ep",
     .help = "Distribute whole experts across the GPUs of all replicas, instead of splitting each expert"},
    {"disable-custom-all-reduce", LAYOUT_COMMANDS, OPTION_SWITCH, FIELD(cluster.disables_one_shot),
     .help = "Use NCCL for every all-reduce, instead of glim's one-shot kernel for small ones"},
    {"tp-overlap-threshold", LAYOUT_COMMANDS, OPTION_SIZE_OR_AUTO, FIELD(cluster.overlap_threshold), "N",
     "auto", 1, INT32_MAX,
     .help = "A prefill step of at least so many tokens runs as two halves, so that its all-reduces overlap "
             "computation. auto is 4096 without NVLink, and never with it"},
    {"rank-devices", LAYOUT_COMMANDS, OPTION_TEXT, FIELD(cluster.devices), "N,N...",
     .help =
         "The index of the visible GPU for each rank on this host. In tests, several ranks may share one"},
    {"device-ids", LAYOUT_COMMANDS, OPTION_TEXT, .value = "N,N...", .stands_for = "rank-devices",
     .help = "vLLM's name for --rank-devices"},
    {"nnodes", HOSTS_COMMANDS, OPTION_SIZE, FIELD(cluster.n_hosts), "N", "1", 1, MAX_RANKS, .alias = "n",
     .help = "The number of hosts. Each runs an equal share of the ranks"},
    {"node-rank", HOSTS_COMMANDS, OPTION_SIZE, FIELD(cluster.host), "N", "0", 0, MAX_RANKS - 1, .alias = "r",
     .help = "The index of this host, from 0"},
    {"master-addr", HOSTS_COMMANDS, OPTION_TEXT, FIELD(cluster.leader_address), "ADDRESS", "127.0.0.1",
     .help = "The address of the first host, to which the others connect"},
    {"master-port", HOSTS_COMMANDS, OPTION_SIZE, FIELD(cluster.leader_port), "N", "29501", 1, 65535,
     .help = "The port on which the first host waits for the others"},
    {"headless", HOSTS_COMMANDS, OPTION_SWITCH, FIELD(cluster.is_headless),
     .help = "Serve no HTTP. Give this on every host but the first, unless a load balancer sends requests to "
             "each"},

    HEADING("Data parallelism across hosts"),
    {"data-parallel-size-local", COMMAND_SERVE, OPTION_SIZE, FIELD(data_parallel.size_local), "N", NULL, 1,
     MAX_RANKS, .alias = "dpl", .help = "The number of replicas on each host. The default is all of them"},
    {"data-parallel-start-rank", COMMAND_SERVE, OPTION_SIZE, FIELD(data_parallel.start_rank), "N", NULL, 0,
     MAX_RANKS - 1, .alias = "dpr",
     .help = "This host's first replica, from 0. Without --headless it implies --data-parallel-hybrid-lb"},
    {"data-parallel-rank", COMMAND_SERVE, OPTION_SIZE, FIELD(data_parallel.rank), "N", NULL, 0, MAX_RANKS - 1,
     .alias = "dpn",
     .help = "The one replica that this command runs. It implies --data-parallel-external-lb"},
    {"data-parallel-address", COMMAND_SERVE, OPTION_TEXT, FIELD(data_parallel.address), "ADDRESS",
     .alias = "dpa", .help = "The address of the host with replica 0. The default is --master-addr"},
    {"data-parallel-rpc-port", COMMAND_SERVE, OPTION_SIZE, FIELD(data_parallel.rpc_port), "N", "29550", 1,
     65535, .alias = "dpp",
     .help =
         "The port on which that host waits for the others. With --nnodes, --master-port is used instead"},
    {"data-parallel-hybrid-lb", COMMAND_SERVE, OPTION_SWITCH, FIELD(data_parallel.is_hybrid), .alias = "dph",
     .help = "Serve HTTP on this host, and balance its requests among its own replicas"},
    {"data-parallel-external-lb", COMMAND_SERVE, OPTION_SWITCH, FIELD(data_parallel.is_external),
     .alias = "dpe", .help = "Run one replica, and serve HTTP for it alone"},
    {"data-parallel-multi-port-external-lb", COMMAND_SERVE, OPTION_SWITCH, FIELD(data_parallel.is_multi_port),
     .alias = "dpm",
     .help = "Serve each of this host's replicas on a port of its own, counting up from --port"},
    {"data-parallel-supervisor-port", COMMAND_SERVE, OPTION_SIZE, FIELD(data_parallel.supervisor_port), "N",
     "9256", 0, 65535,
     .help = "With a port for each replica, the port that answers /health, /ready and /readyz for them all"},

    HEADING("Device and kernels"),
    {"device", DEVICE_COMMANDS, OPTION_CHOICE, FIELD(engine.device), "auto|cpu|cuda|rocm", "auto",
     .help = "auto uses the GPU if there is one, and otherwise the CPU"},
    {"kernels", DEVICE_COMMANDS, OPTION_TEXT, FIELD(engine.kernels), "OPERATION=NAME,...",
     .help = "Force kernels, or tiers such as portable. A NAME alone applies to every operation that has it; "
             "`glim kernels` lists them"},
    {"emulate-arch", DEVICE_COMMANDS, OPTION_TEXT, FIELD(engine.emulate_arch), "ARCH[:SMS]",
     .help = "Run the kernels that a lesser NVIDIA GPU would get, such as sm_120, or sm_90:78 for fewer SMs"},
    {"enforce-eager", ENGINE_COMMANDS, OPTION_SWITCH, FIELD(engine.enforce_eager),
     .help = "Do not use CUDA graphs"},
    {"deterministic", ENGINE_COMMANDS, OPTION_SWITCH, FIELD(engine.deterministic),
     .variable = "VLLM_BATCH_INVARIANT",
     .help = "Give a seeded request bit-identical output, whatever else is in the batch. "
             "VLLM_BATCH_INVARIANT=1 does the same"},
    {"seed", ENGINE_COMMANDS, OPTION_SEED, FIELD(engine.seed), "N",
     .help = "The seed from which requests without one get theirs. The default is random"},

    HEADING("A machine that is not present"),
    {"gpu", COMMAND_KERNELS | COMMAND_PLAN, OPTION_TEXT, FIELD(gpu), "NAME",
     .help = "Assume this card, such as h200, b200, rtx-pro-6000, gb10 or mi300x"},
    {"arch", COMMAND_KERNELS | COMMAND_PLAN, OPTION_TEXT, FIELD(arch), "ARCH",
     .help = "Assume a GPU of this architecture, such as sm_121 or gfx942"},
    {"gpu-memory", COMMAND_PLAN, OPTION_GIB, FIELD(gpu_gib), "SIZE", NULL, 0.001, 1e6,
     .help = "Plan for a GPU with this much memory, such as 96GiB or 80GB; a bare number is GiB. It is sm_90 "
             "unless you give --gpu or --arch"},
    {"host-memory", COMMAND_PLAN, OPTION_GIB, FIELD(host_gib), "SIZE", NULL, 0.001, 1e6,
     .help = "Plan for a host with this much memory, and with no GPU unless you give --gpu or --gpu-memory"},

    HEADING("Benchmarks"),
    {"workloads", COMMAND_BENCH, OPTION_WORDS, FIELD(workloads), "WORKLOAD...",
     .help = "By default deep, wide-decode, wide-prefill, dsa-decode and dsa-prefill; the manual lists the "
             "others, such as toy-decode for a CPU"},
    {"json", COMMAND_BENCH, OPTION_SWITCH, FIELD(json), .help = "Print the results as JSON"},
    {"print-sessions", COMMAND_BENCH, OPTION_SWITCH, FIELD(print_sessions),
     .help = "Print the lengths of an agents workload's turns as JSON, and run nothing"},
    {"report", COMMAND_BENCH | COMMAND_SELFTEST, OPTION_SWITCH, FIELD(report),
     .help = "Run both the self-test and a short benchmark, and print one report to paste into an issue"},

    HEADING("Checking a server"),
    {"url", COMMAND_CHECK, OPTION_TEXT, FIELD(check.target.url), "URL",
     .help = "The server to check, if it is not the first argument"},
    {"model", COMMAND_CHECK, OPTION_TEXT, FIELD(check.target.model), "NAME",
     .help = "The model to ask for. The default is the first that the server lists"},
    {"api-key", COMMAND_CHECK, OPTION_TEXT, FIELD(check.target.api_key), "KEY",
     .help = "The API key for URL. It is sent nowhere else"},
    {"against", COMMAND_CHECK, OPTION_TEXT, FIELD(check.comparison_target.url), "URL2",
     .help = "Also check this server, and report where the two servers' answers diverge"},
    {"against-model", COMMAND_CHECK, OPTION_TEXT, FIELD(check.comparison_target.model), "NAME",
     .help = "The model to ask URL2 for. The default is the first that it lists"},
    {"against-api-key", COMMAND_CHECK, OPTION_TEXT, FIELD(check.comparison_target.api_key), "KEY",
     .help = "The API key for URL2. It is sent nowhere else"},
    {"tolerance", COMMAND_CHECK, OPTION_REAL, FIELD(check.tolerance), "GAP", "0.5", 0, 100,
     .help = "How much the two servers' log-probabilities may differ at a token, averaged over its top "
             "alternatives"},
    {"selection-limit", COMMAND_CHECK, OPTION_SIZE, FIELD(check.selection_limit), "N", NULL, 1, 1 << 17,
     .help = "How many tokens the model's sparse attention selects (index_topk). The default is what the "
             "server reports, or else 2048"},
    {"max-tokens", COMMAND_CHECK, OPTION_SIZE, FIELD(check.max_tokens), "N", "16K", 1, INT32_MAX,
     .help = "The maximum tokens in each answer, including its reasoning"},
    {"timeout", COMMAND_CHECK, OPTION_SIZE, FIELD(check.timeout_s), "SECONDS", "1800", 1, 1 << 20,
     .help = "How long to wait for each answer"},

    HEADING("General"),
    {"format", COMMAND_MANUAL, OPTION_CHOICE, FIELD(manual_format), "man|markdown|bash|zsh|fish",
     .help = "What to print, if it is not the first argument"},
    {"config", ALL_COMMANDS, OPTION_TEXT, FIELD(config_file), "FILE",
     .help = "Read options from a YAML file, whose keys are their names. The command line overrides it"},
    {"help", ALL_COMMANDS, OPTION_SWITCH, FIELD(help), .alias = "h", .help = "Print this help"},
};

const size_t option_count = COUNT_OF(option_table);
