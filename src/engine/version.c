#include "glim.h"

const char *glim_version(void)
{
    return GLIM_VERSION;
}
