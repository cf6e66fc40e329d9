// Makes each graph on a llama.cpp process's CPU take longer, by the milliseconds in the file GRAPH_DELAY_FILE.
// The file is read for each graph, so a test can change a running node's speed. The delay uses no CPU time.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int ggml_graph_compute(void *graph, void *plan) {
    static int (*compute)(void *, void *);
    if (!compute) {
        Dl_info caller;  // the CPU backend, whose symbols may not be in the global scope
        dladdr(__builtin_return_address(0), &caller);
        compute = dlsym(dlopen(caller.dli_fname, RTLD_NOW | RTLD_NOLOAD), "ggml_graph_compute");
    }
    int milliseconds = 0;
    FILE *file = fopen(getenv("GRAPH_DELAY_FILE"), "re");
    if (file) {
        if (fscanf(file, "%d", &milliseconds) == 1) usleep(1000 * milliseconds);
        fclose(file);
    }
    return compute(graph, plan);
}
