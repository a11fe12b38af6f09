/* The settings that follow from several options together. */
#pragma once

#include "cli/options.h"

/* Checks the layout, and fills in the fields that no option sets by itself. */
bool settings_derive(settings *s, error *err);

/* For a server without --host: warns if its other options show that other machines are meant to call it. */
void settings_warn_if_unreachable(const settings *s);
