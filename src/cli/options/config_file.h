/* The YAML file that --config names: a map from options' names to their values. */
#pragma once

#include "cli/options.h"

/* Takes a key and its words, of which there is at least one. The settings own the words. */
typedef bool config_entry_reader(void *user, const char *key, word_list words, error *err);

/* A list gives a word for each item, a map gives its JSON, and null or an empty list gives no words. */
bool config_file_read(const char *path, settings *s, config_entry_reader *read_entry, void *user, error *err);
