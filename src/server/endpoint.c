#include "server/endpoint.h"

#include <stdio.h>

endpoint_description endpoint_describe(const endpoint *e)
{
    endpoint_description out = {""};
    if (e->is_supervisor)
        snprintf(out.text, sizeof out.text, "the supervisor");
    else if (e->n_replicas == 1)
        snprintf(out.text, sizeof out.text, "replica %d", e->first_replica);
    else if (e->n_replicas > 1)
        snprintf(out.text, sizeof out.text, "replicas %d to %d", e->first_replica,
                 e->first_replica + e->n_replicas - 1);
    return out;
}
