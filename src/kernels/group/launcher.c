#include "kernels/group/launcher.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"

static const struct {
    const char *rank;
    const char *ranks;
} VARIABLES[] = {
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}, /* Open MPI */
    {"PMI_RANK", "PMI_SIZE"},                         /* MPICH and its kin */
};

/* From the program's folder: in a build, and installed. */
static const char *const FOLDERS[] = {".", "../lib/nybble"};

static int read_number(const char *variable)
{
    const char *text = getenv(variable);
    long number = text ? strtol(text, NULL, 10) : 0;
    return number > 0 && number <= INT_MAX ? (int)number : 0;
}

Launch launch_find(void)
{
    for (size_t i = 0; i < COUNT_OF(VARIABLES); i++) {
        Launch launch = {read_number(VARIABLES[i].rank), .ranks = read_number(VARIABLES[i].ranks)};
        if (launch.ranks > 1 && launch.rank < launch.ranks) {
            return launch;
        }
    }
    return (Launch){0};
}

/* For the caller to free; or NULL. */
static char *find_module(void)
{
    char program[PATH_MAX] = {0};
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) {
        return NULL;
    }
    const char *folder = dirname(program);
    for (size_t i = 0; i < COUNT_OF(FOLDERS); i++) {
        char *path = string_format("%s/%s/" LAUNCHER_MODULE, folder, FOLDERS[i]);
        if (access(path, F_OK) == 0) {
            return path;
        }
        free(path);
    }
    return NULL;
}

const Launcher *launcher_open(Error *error)
{
    char *path = find_module();
    if (!path) {
        error_set(error, ERROR_NOT_FOUND,
                  "running under mpirun needs " LAUNCHER_MODULE " beside the program, or in "
                  "../lib/nybble from there: install your MPI's headers and build again");
        return NULL;
    }
    void *module = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* MPI's plug-ins need its symbols */
    const Launcher *launcher = module ? dlsym(module, LAUNCHER_SYMBOL) : NULL;
    if (!launcher) {
        error_set(error, ERROR_INVALID, "cannot use %s: %s; build it again on this host", path,
                  dlerror());
    }
    free(path);
    return launcher;
}
