/* Makes the links that a rank's tensors travel on. All ranks open them together. */
#pragma once

#include "cluster/launch.h"
#include "model/forward.h"

typedef struct links links;

/* The device and the cluster must outlive them. */
links *links_open(const rank_site *site, device *dev, const model_config *config, dtype activations,
                  error *err);
/* The device must be idle, and graphs that use them freed. Accepts null. */
void links_close(links *l);

/* Accepts null. */
rank_links links_view(const links *l);
