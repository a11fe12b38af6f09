/* Gathers what the command line, the config file and the environment say of each option, and applies the
 * first of them that says anything. */
#include "cli/options.h"

#include "base/common.h"
#include "base/log.h"
#include "cli/options/config_file.h"
#include "cli/options/objects.h"
#include "cli/options/values.h"

#include <stdlib.h>
#include <string.h>

/* What one source says of one option. */
typedef struct {
    word_list words;     /* none if it is absent */
    json_object *dotted; /* what its dotted keys make, which replaces the words */
} mention;

typedef struct {
    const command *command;
    settings *settings;
    mention *mentions; /* for each row of the table */
} source;

/* An option's name as it was written. */
typedef struct {
    const option *option;
    bool is_negated;
    span path; /* what follows the first dot; its data is null if there is none */
} key;

static bool is_given(const mention *m)
{
    return m->words.count > 0 || m->dotted;
}

static mention *mention_of(const source *from, const option *o)
{
    return &from->mentions[o - option_table];
}

static word_list switch_word(bool is_on)
{
    static const char *words[] = {"false", "true"};
    return (word_list){&words[is_on], 1};
}

static bool read_key(const command *c, span text, bool is_alias, key *k, error *err)
{
    const char *dot = memchr(text.data, '.', text.length);
    span name = {text.data, dot ? (size_t)(dot - text.data) : text.length};
    *k = (key){.path = {dot ? dot + 1 : NULL, dot ? text.length - name.length - 1 : 0}};
    k->option = is_alias ? option_find_alias(c, name, err) : option_find(c, name, &k->is_negated, err);
    return k->option && (!dot || k->option->kind == OPTION_OBJECT ||
                         fail(err, "--%s takes no dotted keys", k->option->name));
}

static bool note(source *from, const key *k, word_list words, error *err)
{
    mention *m = mention_of(from, k->option);
    if (!k->path.data) {
        if (m->words.count > 0)
            log_warning("--%s is given more than once; the last one counts", k->option->name);
        m->words = words;
        return true;
    }
    if (!m->dotted)
        m->dotted = json_object_new_object();
    for (size_t i = 0; i < words.count; i++)
        if (!object_set_path(m->dotted, k->path, words.words[i], err))
            return error_prefix(err, "--%s", k->option->name);
    return true;
}

/* ---- The command line ---- */

static bool starts_with_value(word_list rest)
{
    return rest.count > 0 && strncmp(*rest.words, "--", 2) != 0;
}

/* Takes the first word, and if `takes_many` those after it up to the next option. */
static word_list take_words(word_list *rest, bool takes_many)
{
    word_list taken = {rest->words, 1};
    while (takes_many && taken.count < rest->count && *rest->words[taken.count] != '-')
        taken.count++;
    *rest = (word_list){rest->words + taken.count, rest->count - taken.count};
    return taken;
}

static bool take_operand(source *from, word_list *rest, error *err)
{
    if (!from->command->operand)
        return fail(err, "glim %s takes only options, not '%s'", from->command->name, *rest->words);
    key k = {.option = option_named(from->command, from->command->operand)};
    if (is_given(mention_of(from, k.option)))
        return fail(err, "unexpected argument '%s': %s is already given", *rest->words, k.option->value);
    return note(from, &k, take_words(rest, option_takes_many(k.option)), err);
}

static bool take_option(source *from, word_list *rest, error *err)
{
    word_list own = take_words(rest, false);
    bool is_alias = own.words[0][1] != '-';
    const char *name = own.words[0] + (is_alias ? 1 : 2);
    size_t length = strcspn(name, "=");
    bool has_attached_value = name[length] == '=';
    key k;
    if (!read_key(from->command, (span){name, length}, is_alias, &k, err))
        return false;
    const option *o = k.option;
    if (option_is_switch(o))
        return has_attached_value ? fail(err, "--%s takes no value", o->name)
                                  : note(from, &k, switch_word(!k.is_negated), err);
    if (has_attached_value) {
        own.words[0] = name + length + 1;
        return note(from, &k, own, err);
    }
    return starts_with_value(*rest) ? note(from, &k, take_words(rest, option_takes_many(o)), err)
                                    : fail(err, "--%s needs a value: %s", o->name, o->value);
}

static bool read_arguments(source *from, word_list rest, error *err)
{
    while (rest.count > 0)
        if (!(**rest.words == '-' ? take_option : take_operand)(from, &rest, err))
            return false;
    return true;
}

/* ---- The config file ---- */

static bool take_entry(void *user, const char *name, word_list words, error *err)
{
    source *from = user;
    key k;
    if (!read_key(from->command, span_of(name), false, &k, err))
        return false;
    if (k.option == option_named(from->command, "config"))
        return fail(err, "one config file cannot name another");
    if (k.path.data && words.count > 1 && name[strlen(name) - 1] != '+')
        return fail(err, "a list for a dotted key needs a '+' after the key");
    bool is_on;
    if (k.is_negated && words.count == 1 && parse_switch(*words.words, &is_on))
        words = switch_word(!is_on);
    return note(from, &k, words, err);
}

static bool read_config_file(const source *line, source *file, error *err)
{
    word_list path = mention_of(line, option_named(line->command, "config"))->words;
    return path.count == 0 || config_file_read(*path.words, file->settings, take_entry, file, err);
}

/* ---- Settling ---- */

/* None if no source speaks of the option. */
static word_list choose_words(const option *o, const source *line, const source *file)
{
    const mention *m = is_given(mention_of(line, o)) ? mention_of(line, o) : mention_of(file, o);
    if (m->dotted && m->words.count > 0)
        log_warning("the dotted keys of --%s replace its whole value", o->name);
    const char *text = m->dotted ? settings_own_json(line->settings, m->dotted) : NULL;
    if (!is_given(m) && o->variable)
        text = getenv(o->variable);
    if (!text || !*text)
        return m->words;
    word_list words = settings_own_words(line->settings, 1);
    words.words[0] = text;
    return words;
}

static bool apply(const source *line, const source *file, error *err)
{
    const command *c = line->command;
    buffer ignored = {0};
    bool ok = true, has_selector = false;
    for (const option *o = option_table; ok && o < option_table + option_count; o++) {
        word_list words = o->commands & c->id ? choose_words(o, line, file) : (word_list){0};
        if (words.count == 0)
            continue;
        ok = option_set(o, words, line->settings, err);
        bool is_on = true;
        if (option_is_switch(o))
            parse_switch(*words.words, &is_on);
        if (option_is_ignored(o))
            buffer_printf(&ignored, "%s--%s%s", ignored.length ? ", " : "", is_on ? "" : "no-", o->name);
        has_selector |= o->role == ROLE_SELECTOR;
    }
    if (ok && ignored.length > 0)
        log_warning("ignoring what only chooses vLLM's internals: %s%s", ignored.data,
                    has_selector ? "; --kernels chooses glim's kernels" : "");
    buffer_free(&ignored);
    return ok;
}

static bool check_operand(const source *line, const source *file, error *err)
{
    const command *c = line->command;
    const option *o = c->needs_operand ? option_named(c, c->operand) : NULL;
    return !o || line->settings->help || is_given(mention_of(line, o)) || is_given(mention_of(file, o)) ||
           fail(err, "%s is missing: glim %s %s [OPTION...]", o->value, c->name, o->value);
}

bool options_parse(const command *c, word_list arguments, settings *s, error *err)
{
    settings_set_defaults(s);
    mention *mentions = xcalloc(2 * option_count, sizeof *mentions);
    source line = {c, s, mentions}, file = {c, s, mentions + option_count};
    bool ok = read_arguments(&line, arguments, err) && read_config_file(&line, &file, err) &&
              apply(&line, &file, err) && check_operand(&line, &file, err) &&
              cluster_check_options(&s->cluster, err);
    for (size_t i = 0; i < 2 * option_count; i++)
        json_object_put(mentions[i].dotted);
    free(mentions);
    if (s->offload_gib >= 0)
        s->engine.offload_bytes = s->offload_gib > 1e-9 ? (int64_t)(s->offload_gib * (1 << 30)) : -1;
    return ok;
}
