/* Reads each option from the command line, the config file or the environment, in that order of precedence.
 */
#include "cli/options.h"

#include "base/common.h"
#include "base/log.h"
#include "cli/options/config_file.h"
#include "cli/options/derived.h"
#include "cli/options/objects.h"
#include "cli/options/values.h"

#include <stdlib.h>
#include <string.h>

/* The value that one source gives for one option. */
typedef struct {
    word_list words;        /* none if it is absent */
    json_object *dotted;    /* the object built from keys such as --OPTION.a.b; it overrides `words` */
    json_object *shortcuts; /* keys from options such as --spec-tokens, which are added to either */
} option_input;

typedef struct {
    const command *command;
    settings *settings;
    option_input *inputs; /* for each row of the table */
} option_source;

/* An option's name as it was written. */
typedef struct {
    const option *option;
    bool is_negated;
    span path;        /* what follows the first dot; its data is null if there is none */
    bool is_shortcut; /* the path comes from the option's `stands_for` */
} key;

static bool is_given(const option_input *m)
{
    return m->words.count > 0 || m->dotted || m->shortcuts;
}

static option_input *input_for(const option_source *from, const option *o)
{
    return &from->inputs[option_index(o)];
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
    if (k->option && k->option->stands_for && !dot) {
        bool ok = read_key(c, span_of(k->option->stands_for), false, k, err);
        k->is_shortcut = true;
        return ok;
    }
    return k->option &&
           (!dot || k->option->kind == OPTION_OBJECT ||
            fail(err, "--%s takes no dotted keys, since its value is not a JSON object", k->option->name));
}

static bool record_input(option_source *from, const key *k, word_list words, error *err)
{
    option_input *m = input_for(from, k->option);
    if (!k->path.data) {
        if (m->words.count > 0)
            log_warning("--%s is given more than once; the last one counts", k->option->name);
        m->words = words;
        return true;
    }
    json_object **object = k->is_shortcut ? &m->shortcuts : &m->dotted;
    if (!*object)
        *object = json_object_new_object();
    for (size_t i = 0; i < words.count; i++)
        if (!object_set_path(*object, k->path, words.words[i], err))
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

static bool take_operand(option_source *from, word_list *rest, error *err)
{
    if (!from->command->operand)
        return fail(err, "glim %s takes only options, not '%s'", from->command->name, *rest->words);
    key k = {.option = option_named(from->command, from->command->operand)};
    if (is_given(input_for(from, k.option)))
        return fail(err, "unexpected argument '%s': %s is already given", *rest->words, k.option->value);
    return record_input(from, &k, take_words(rest, option_takes_many(k.option)), err);
}

static bool take_option(option_source *from, word_list *rest, error *err)
{
    word_list own = take_words(rest, false);
    bool is_alias = own.words[0][1] != '-';
    const char *name = own.words[0] + (is_alias ? 1 : 2);
    size_t length = strcspn(name, "=");
    bool has_attached_value = name[length] == '=';
    key k;
    if (!read_key(from->command, (span){name, length}, is_alias, &k, err)) {
        /* An alias of one letter may be joined to its value, as in -O3. */
        error ignored;
        if (!is_alias || length < 2 || !read_key(from->command, (span){name, 1}, true, &k, &ignored) ||
            option_is_switch(k.option))
            return false;
        own.words[0] = name + 1;
        return record_input(from, &k, own, err);
    }
    const option *o = k.option;
    /* vLLM's --help=TOPIC shows a part of the help. */
    has_attached_value &= strcmp(o->name, "help") != 0;
    if (option_is_switch(o))
        return has_attached_value
                   ? fail(err, "--%s takes no value; write --%s or --no-%s", o->name, o->name, o->name)
                   : record_input(from, &k, switch_word(!k.is_negated), err);
    if (has_attached_value) {
        own.words[0] = name + length + 1;
        return record_input(from, &k, own, err);
    }
    if (o->kind == OPTION_OPTIONAL_TEXT && (rest->count == 0 || **rest->words == '-'))
        return true;
    return starts_with_value(*rest) ? record_input(from, &k, take_words(rest, option_takes_many(o)), err)
                                    : fail(err, "--%s needs a value: %s", o->name, o->value);
}

static bool read_arguments(option_source *from, word_list rest, error *err)
{
    while (rest.count > 0)
        if (!(**rest.words == '-' ? take_option : take_operand)(from, &rest, err))
            return false;
    return true;
}

/* ---- The config file ---- */

static bool take_entry(void *user, const char *name, word_list words, error *err)
{
    option_source *from = user;
    key k;
    bool is_known = read_key(from->command, span_of(name), false, &k, err);
    if (words.count == 0)
        return !is_known || !k.option->restricts_access ||
               fail(err, "%s is empty. Give it a value, in quotes if it starts with '#', or remove the line",
                    k.option->name);
    if (!is_known)
        return false;
    if (k.option == option_named(from->command, "config"))
        return fail(err, "one config file cannot name another");
    if (k.path.data && words.count > 1 && name[strlen(name) - 1] != '+')
        return fail(err, "a list for a dotted key needs a '+' after the key");
    bool is_on;
    if (k.option->kind == OPTION_OPTIONAL_TEXT && option_parse_switch(*words.words, &is_on))
        return true;
    if (k.is_negated && words.count == 1 && option_parse_switch(*words.words, &is_on))
        words = switch_word(!is_on);
    return record_input(from, &k, words, err);
}

/* Gives *object each key of `defaults` that it lacks, at every depth. */
static void add_missing_keys(json_object **object, json_object *defaults)
{
    if (!*object)
        *object = json_object_get(defaults);
    if (*object == defaults || !json_object_is_type(*object, json_type_object) ||
        !json_object_is_type(defaults, json_type_object))
        return;
    json_object_object_foreach(defaults, name, value)
    {
        json_object *own;
        if (!json_object_object_get_ex(*object, name, &own))
            json_object_object_add(*object, name, json_object_get(value));
        else if (own)
            add_missing_keys(&own, value);
    }
}

static option_source source_new(const command *c, settings *s)
{
    return (option_source){c, s, xcalloc(option_count_all(), sizeof(option_input))};
}

static void source_free(option_source *from)
{
    for (size_t i = 0; i < option_count_all(); i++) {
        json_object_put(from->inputs[i].dotted);
        json_object_put(from->inputs[i].shortcuts);
    }
    free(from->inputs);
}

/* Adds what the config file gives and the command line does not. */
static bool add_config_file(option_source *line, error *err)
{
    word_list path = input_for(line, option_named(line->command, "config"))->words;
    if (path.count == 0)
        return true;
    option_source file = source_new(line->command, line->settings);
    bool ok = config_file_read(*path.words, line->settings, take_entry, &file, err);
    for (size_t i = 0; i < option_count_all(); i++) {
        option_input *own = &line->inputs[i];
        if (own->words.count > 0)
            continue;
        own->words = file.inputs[i].words;
        add_missing_keys(&own->dotted, file.inputs[i].dotted);
        add_missing_keys(&own->shortcuts, file.inputs[i].shortcuts);
    }
    source_free(&file);
    return ok;
}

/* ---- Applying the values ---- */

static const char *add_shortcuts(settings *s, const char *text, json_object *shortcuts)
{
    error reported_later;
    json_object *object = json_parse_object(span_of(option_expand_sizes(s, text)), &reported_later);
    if (!object)
        return text;
    json_object_object_foreach(shortcuts, name, value)
    {
        json_object_object_add(object, name, json_object_get(value));
    }
    text = settings_own_json(s, object);
    json_object_put(object);
    return text;
}

/* vLLM reads None, and an empty value, as the absence of an option that has no default. */
static bool means_absent(const command *c, const option *o, word_list words)
{
    bool is_operand = c->operand && strcmp(o->name, c->operand) == 0;
    if (!(c->id & COMMAND_SERVE) || is_operand || o->restricts_access || option_is_switch(o) ||
        (option_takes_many(o) && o->role == ROLE_HONOURED) || words.count != 1)
        return false;
    bool is_none = strcmp(*words.words, "None") == 0;
    if (o->role == ROLE_HONOURED && o->default_text)
        return is_none && strcmp(o->default_text, "auto") == 0;
    return is_none || !**words.words;
}

/* Returns the value that was given, or else that of the option's variable, or else no words. */
static word_list choose_words(const option *o, const option_source *from)
{
    const option_input *m = input_for(from, o);
    if (m->dotted && m->words.count > 0)
        log_warning("the dotted keys of --%s replace its whole value", o->name);
    const char *text = m->dotted ? settings_own_json(from->settings, m->dotted) : NULL;
    if (m->shortcuts)
        text = add_shortcuts(from->settings,
                             text                 ? text
                             : m->words.count > 0 ? *m->words.words
                                                  : "{}",
                             m->shortcuts);
    if (!is_given(m) && o->variable)
        text = getenv(o->variable);
    if (!text || !*text)
        return m->words;
    word_list words = settings_own_words(from->settings, 1);
    words.words[0] = text;
    return words;
}

/* A variable that is set but blank usually stands for a secret that failed to load. */
static bool check_variable(const option *o, const option_source *from, error *err)
{
    bool is_used = o->restricts_access && o->variable && (o->commands & from->command->id) &&
                   !is_given(input_for(from, o));
    const char *text = is_used ? getenv(o->variable) : NULL;
    return !text || text[strspn(text, " \t\r\n")] ||
           fail(err, "%s is set but blank. Give it a value, or unset it to run without --%s", o->variable,
                o->name);
}

/* The one notice about ignored options. */
typedef struct {
    buffer names, advice;
} ignored_notice;

static void note_ignored(ignored_notice *notice, const option *o, const char *value)
{
    bool is_on = true;
    if (option_is_switch(o))
        option_parse_switch(value, &is_on);
    buffer_printf(&notice->names, "%s--%s%s", notice->names.length ? ", " : "", is_on ? "" : "no-", o->name);
    if (o->help && (!o->default_text || strcmp(value, o->default_text) == 0) &&
        !strstr(buffer_span(&notice->advice).data, o->help))
        buffer_printf(&notice->advice, "; %s", o->help);
}

static bool apply(const option_source *from, error *err)
{
    const command *c = from->command;
    ignored_notice ignored = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < option_count_all(); i++) {
        const option *o = option_at(i);
        ok = from->settings->help || check_variable(o, from, err);
        word_list words = ok && o->commands & c->id ? choose_words(o, from) : (word_list){0};
        if (words.count == 0 || means_absent(c, o, words))
            continue;
        ok = option_set(o, words, from->settings, err);
        if (o->role == ROLE_IGNORED)
            note_ignored(&ignored, o, *words.words);
    }
    if (ok && ignored.names.length > 0)
        log_warning("ignoring options that only concern vLLM's internals: %s%s", ignored.names.data,
                    buffer_span(&ignored.advice).data);
    buffer_free(&ignored.names);
    buffer_free(&ignored.advice);
    return ok;
}

static bool check_operand(const option_source *from, error *err)
{
    const command *c = from->command;
    const option *o = c->needs_operand && !from->settings->chat_url ? option_named(c, c->operand) : NULL;
    return !o || from->settings->help || is_given(input_for(from, o)) ||
           fail(err, "%s is missing: glim %s %s [OPTION...]", o->value, c->name, o->value);
}

/* Of the options that chat shares with serve, only these few mean anything with --url. */
static bool check_remote_chat(const option_source *from, error *err)
{
    static const char *const carried[] = {"model", "seed", "log-level", "default-chat-template-kwargs"};
    for (const option *o = option_table; from->settings->chat_url && o < option_table + option_count; o++) {
        bool is_local = (o->commands & COMMAND_SERVE) && !(o->commands & COMMAND_CHECK);
        for (size_t i = 0; i < COUNT_OF(carried); i++)
            is_local &= strcmp(o->name, carried[i]) != 0;
        if (is_local && is_given(input_for(from, o)))
            return fail(err, "--%s is for a model that glim loads itself, so it cannot go with --url",
                        o->name);
    }
    return true;
}

bool options_parse(const command *c, word_list arguments, settings *s, error *err)
{
    settings_set_defaults(s);
    option_source from = source_new(c, s);
    bool ok = read_arguments(&from, arguments, err) && add_config_file(&from, err) && apply(&from, err) &&
              check_operand(&from, err) && check_remote_chat(&from, err) && settings_derive(s, err);
    if (ok && c->id == COMMAND_SERVE && choose_words(option_named(c, "host"), &from).count == 0)
        settings_warn_if_unreachable(s);
    source_free(&from);
    return ok;
}
