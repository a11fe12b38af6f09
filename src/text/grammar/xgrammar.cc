#include "text/grammar/xgrammar.h"

#include "base/common.h"
#include "base/work_monitor.h"

#include <ctime>
#include <optional>
#include <pthread.h>
#include <system_error>
#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

namespace
{

/* ---- Budgets ---- */

struct budget {
    double seconds; /* of the thread's own processor time, so that other load does not count */
    int64_t bytes;
};

constexpr budget TO_COMPILE = {10, int64_t{1} << 29};
constexpr budget TO_COMPILE_EAGERLY = {1, int64_t{1} << 27};
constexpr size_t MAX_EAGER_SOURCE_BYTES = 1 << 14;
constexpr budget TO_MATCH = {1, int64_t{1} << 28};

/* This is not a std::exception, because XGrammar would catch that. */
struct over_budget {
    const char *resource;
};

double thread_seconds()
{
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The budget of one call into XGrammar. XGrammar cannot be interrupted, but it allocates often, so its
 * allocator checks the budget and throws. */
struct guarded_call {
    budget left;
    double deadline = 0;
    uint64_t n_allocations = 0;
    int64_t reserved_down_to = left.bytes; /* the lowest left.bytes that the work monitor has been told of */

    void charge(size_t n_bytes)
    {
        constexpr uint64_t ALLOCATIONS_PER_LOOK = 64;
        constexpr int64_t RESERVATION_BYTES = 64 << 10;
        left.bytes -= (int64_t)n_bytes;
        if (std::uncaught_exceptions() > 0)
            return;
        if (left.bytes < 0)
            throw over_budget{"memory"};
        if (reserved_down_to - left.bytes > RESERVATION_BYTES) {
            error recorded_by_monitor;
            if (!work_reserve_memory((size_t)(reserved_down_to - left.bytes), &recorded_by_monitor))
                throw over_budget{"memory"};
            reserved_down_to = left.bytes;
        }
        if (++n_allocations % ALLOCATIONS_PER_LOOK != 0)
            return;
        if (!work_may_continue())
            throw over_budget{"time"};
        if (deadline == 0) /* most calls end sooner, and never read the clock */
            deadline = thread_seconds() + left.seconds;
        else if (thread_seconds() > deadline)
            throw over_budget{"time"};
    }
};

thread_local guarded_call *current_call;
/* While a grammar compiles, XGrammar's first warning: each says that it will ignore something. */
thread_local std::string *first_warning;

template <typename Body>
bool guard(budget allowed, error *err, Body body)
{
    guarded_call call = {allowed};
    bool ok = false;
    current_call = &call;
    try {
        body();
        ok = true;
    } catch (const over_budget &over) {
        fail(err, "the grammar is too complex: it needs too much %s", over.resource);
    } catch (const std::exception &fault) {
        fail(err, "%s", fault.what());
    }
    current_call = nullptr;
    return ok;
}

/* XGrammar recurses as deeply as its input nests, so it runs on a thread with a very large stack. */
template <typename Body>
void run_on_own_thread(Body body, error *err)
{
    constexpr size_t STACK_BYTES = size_t{1} << 29;
    if (!work_expect_long(err))
        return;
    auto monitored = [&body, monitor = work_monitor_current()] {
        work_monitor_set_current(monitor);
        body();
    };
    auto run = [](void *untyped) -> void * {
        (*static_cast<decltype(monitored) *>(untyped))();
        return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t thread;
    int failure = pthread_create(&thread, &attributes, run, &monitored);
    pthread_attr_destroy(&attributes);
    if (failure == 0)
        pthread_join(thread, nullptr);
    else
        fail(err, "cannot start a thread: %s", std::generic_category().message(failure).c_str());
}

} // namespace

/* ---- What XGrammar is built to call: see cmake/xgrammar.cmake ---- */

extern "C" void *xgrammar_allocate(size_t n_bytes)
{
    if (current_call)
        current_call->charge(n_bytes);
    return ::operator new(n_bytes);
}

extern "C" void xgrammar_deallocate(void *memory, size_t n_bytes)
{
    if (current_call)
        current_call->left.bytes += (int64_t)n_bytes;
    ::operator delete(memory);
}

namespace xgrammar
{

[[noreturn]] void LogFatalImpl(const std::string &, int, const std::string &message)
{
    /* The message of a failed check begins with the C++ condition, which means nothing to a client. */
    constexpr std::string_view END_OF_CONDITION = " is false: ";
    size_t at = message.starts_with("Check failed") ? message.find(END_OF_CONDITION) : std::string::npos;
    throw std::runtime_error(at == std::string::npos ? message
                                                     : message.substr(at + END_OF_CONDITION.size()));
}

void LogMessageImpl(const std::string &, int, int, const std::string &message)
{
    if (first_warning && first_warning->empty())
        *first_warning = message;
}

} // namespace xgrammar

/* ---- Compiling ---- */

struct xgrammar_vocabulary {
    xgrammar::TokenizerInfo info;
};

struct xgrammar_compiled {
    xgrammar::CompiledGrammar grammar;
};

xgrammar_vocabulary *xgrammar_vocabulary_create(const span *tokens, int32_t n_tokens)
{
    std::vector<std::string> texts;
    texts.reserve(n_tokens);
    for (int32_t id = 0; id < n_tokens; id++)
        texts.emplace_back(tokens[id].data, tokens[id].length);
    /* XGrammar gets no stop tokens, since grammar.c decides when an output may end. */
    return new xgrammar_vocabulary{{texts, xgrammar::VocabType::RAW, n_tokens, std::vector<int32_t>{}}};
}

void xgrammar_vocabulary_free(xgrammar_vocabulary *v)
{
    delete v;
}

static xgrammar::Grammar parse_lark(const std::string &lark,
                                    const std::optional<xgrammar::TokenizerInfo> &tokenizer)
{
    /* XGrammar's own reading of a schema lets invalid values through. */
    if (lark.find("%json") != std::string::npos)
        throw std::runtime_error("%json is not supported in a grammar; give the schema as `json` instead");
    return xgrammar::Grammar::FromLark(lark, tokenizer);
}

/* Runs a body that parses or compiles, and returns whether it did so. */
template <typename Body>
static bool run_without_warnings(error *err, Body body)
{
    std::string warning;
    bool ok = false;
    run_on_own_thread(
        [&] {
            first_warning = &warning;
            ok = body();
        },
        err);
    return ok && (warning.empty() || fail(err, "not all of it can be enforced: %s", warning.c_str()));
}

bool xgrammar_check_lark(span lark, error *err)
{
    std::string text(lark.data, lark.length);
    return run_without_warnings(err, [&] { return guard(TO_COMPILE, err, [&] { parse_lark(text, {}); }); });
}

static xgrammar::Grammar parse(const xgrammar_vocabulary *v, xgrammar_source source)
{
    std::vector<xgrammar::Grammar> parts;
    std::string clients(source.clients.data, source.clients.length);
    if (source.own.length > 0)
        parts.push_back(xgrammar::Grammar::FromEBNF({source.own.data, source.own.length}));
    if (!clients.empty())
        parts.push_back(source.is_lark ? parse_lark(clients, v->info) : xgrammar::Grammar::FromEBNF(clients));
    return parts.size() == 1 ? parts[0] : xgrammar::Grammar::Union(parts);
}

/* XGrammar works out a token mask for each state of the grammar. A small grammar gets all its masks now. An
 * output visits few states of a large one, so there each mask is worked out when it is first needed. */
xgrammar_compiled *xgrammar_compile(const xgrammar_vocabulary *v, xgrammar_source source, error *err)
{
    std::optional<xgrammar::Grammar> parsed;
    std::optional<xgrammar::CompiledGrammar> compiled;
    /* Each grammar gets a compiler of its own, and only an eager one has a cache. A cache that outlived this
     * call could be left half updated when a budget runs out. */
    auto compile = [&](bool is_lazy) {
        compiled = xgrammar::GrammarCompiler(v->info, 1, !is_lazy, -1, is_lazy).CompileGrammar(*parsed);
    };
    bool is_small = source.own.length + source.clients.length <= MAX_EAGER_SOURCE_BYTES;
    bool ok = run_without_warnings(err, [&] {
        return guard(TO_COMPILE, err, [&] { parsed = parse(v, source); }) &&
               ((is_small && guard(TO_COMPILE_EAGERLY, err, [&] { compile(false); })) ||
                guard(TO_COMPILE, err, [&] { compile(true); }));
    });
    return ok && compiled ? new xgrammar_compiled{*compiled} : nullptr;
}

size_t xgrammar_compiled_bytes(const xgrammar_compiled *c)
{
    return c->grammar.MemorySizeBytes();
}

void xgrammar_compiled_free(xgrammar_compiled *c)
{
    delete c;
}

/* ---- Matching ---- */

struct xgrammar_matcher {
    std::optional<xgrammar::GrammarMatcher> state; /* empty after a failure */
    int64_t n_mask_words;
    error failure;
    int64_t n_bytes = 0; /* allocated by its calls, and not freed by them */

    template <typename Body>
    bool use(Body body)
    {
        auto metered = [&] {
            body(*state);
            n_bytes += TO_MATCH.bytes - current_call->left.bytes;
        };
        if (state && !guard(TO_MATCH, &failure, metered))
            state.reset();
        return state.has_value();
    }
};

xgrammar_matcher *xgrammar_matcher_create(const xgrammar_compiled *c)
{
    auto *m = new xgrammar_matcher{{}, CEIL_DIV(c->grammar.GetTokenizerInfo().GetVocabSize(), 32), {}};
    guard(TO_MATCH, &m->failure, [&] { m->state.emplace(c->grammar); });
    return m;
}

void xgrammar_matcher_free(xgrammar_matcher *m)
{
    delete m;
}

size_t xgrammar_matcher_bytes(const xgrammar_matcher *m)
{
    return (size_t)MAX(m->n_bytes, 0);
}

bool xgrammar_fill_mask(xgrammar_matcher *m, uint32_t *mask, error *err)
{
    DLTensor tensor = {mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &m->n_mask_words, nullptr, 0};
    return m->use([&](auto &state) { state.FillNextTokenBitmask(&tensor); }) ||
           fail(err, "%s", m->failure.message);
}

bool xgrammar_accept(xgrammar_matcher *m, int32_t id)
{
    bool is_accepted = false;
    m->use([&](auto &state) { is_accepted = state.AcceptToken(id); });
    return is_accepted;
}

void xgrammar_roll_back(xgrammar_matcher *m, int32_t n_tokens)
{
    m->use([&](auto &state) { state.Rollback(n_tokens); });
}

bool xgrammar_is_complete(xgrammar_matcher *m)
{
    bool is_complete = false;
    m->use([&](auto &state) { is_complete = state.IsCompleted(); });
    return is_complete;
}
