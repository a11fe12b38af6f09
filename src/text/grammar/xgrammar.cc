#include "text/grammar/xgrammar.h"

#include "base/common.h"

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
constexpr budget TO_MATCH = {0.25, int64_t{1} << 28}; /* a step waits for it */

/* Not a std::exception, which XGrammar would catch. */
struct over_budget {
    const char *resource;
};

double thread_seconds()
{
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* One call into XGrammar. It has no way to be stopped, but never goes long without allocating. */
struct guarded_call {
    budget left;
    double deadline = 0;
    uint64_t n_allocations = 0;

    void charge(size_t n_bytes)
    {
        constexpr uint64_t ALLOCATIONS_PER_LOOK = 64;
        left.bytes -= (int64_t)n_bytes;
        if (std::uncaught_exceptions() > 0)
            return;
        if (left.bytes < 0)
            throw over_budget{"memory"};
        if (++n_allocations % ALLOCATIONS_PER_LOOK != 0)
            return;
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

/* XGrammar recurses as deep as its input nests, so it gets a stack to match. */
template <typename Body>
void run_on_own_thread(Body body, error *err)
{
    constexpr size_t STACK_BYTES = size_t{1} << 29;
    auto run = [](void *untyped) -> void * {
        (*static_cast<Body *>(untyped))();
        return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t thread;
    int failure = pthread_create(&thread, &attributes, run, &body);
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
    /* A failed check opens with its condition, in C++. */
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
    /* Ending is the caller's business, so there are no stop tokens. */
    return new xgrammar_vocabulary{{texts, xgrammar::VocabType::RAW, n_tokens, std::vector<int32_t>{}}};
}

void xgrammar_vocabulary_free(xgrammar_vocabulary *v)
{
    delete v;
}

xgrammar_compiled *xgrammar_compile(const xgrammar_vocabulary *v, span source, error *err)
{
    std::optional<xgrammar::CompiledGrammar> compiled;
    std::string warning;
    /* A compiler of its own, whose cache serves the rules that recur in this grammar. A shared one could be
     * left half updated when a budget runs out. */
    auto compile = [&] {
        first_warning = &warning;
        xgrammar::GrammarCompiler compiler(v->info, 1);
        compiled = compiler.CompileStructuralTag({source.data, source.length});
    };
    bool ok = false;
    run_on_own_thread([&] { ok = guard(TO_COMPILE, err, compile); }, err);
    ok = ok && (warning.empty() || fail(err, "not all of it can be enforced: %s", warning.c_str()));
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

    template <typename Body>
    bool use(Body body)
    {
        if (state && !guard(TO_MATCH, &failure, [&] { body(*state); }))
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
