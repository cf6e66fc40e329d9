// Makes a llama.cpp process behave like a slower, dedicated machine, so that two cores can simulate four machines.
// Each graph takes SLOWER times its CPU time, and the process sleeps for the rest. It must compute on one thread.
//
// Real machines do not share a memory bus. Here two graphs at once would each take twice the CPU time, and that would
// be multiplied too. So a lock on SLOWER_LOCK serializes the graphs, and the wait is subtracted from the sleep.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <time.h>

static long long get_nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int ggml_graph_compute(void *graph, void *plan) {
    static int (*compute)(void *, void *);
    static double slowdown;
    static int lock_descriptor;
    if (!compute) {
        Dl_info caller;  // the CPU module, whose symbols are not in the global scope
        dladdr(__builtin_return_address(0), &caller);
        compute = dlsym(dlopen(caller.dli_fname, RTLD_NOW | RTLD_NOLOAD), "ggml_graph_compute");
        slowdown = atof(getenv("SLOWER"));
        lock_descriptor = open(getenv("SLOWER_LOCK"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    }
    prctl(PR_SET_TIMERSLACK, 1);
    long long start = get_nanoseconds(CLOCK_MONOTONIC);
    flock(lock_descriptor, LOCK_EX);
    long long cpu_start = get_nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    int status = compute(graph, plan);
    long long end = start + (long long)(slowdown * (get_nanoseconds(CLOCK_THREAD_CPUTIME_ID) - cpu_start));
    flock(lock_descriptor, LOCK_UN);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){end / 1000000000, end % 1000000000}, NULL);
    return status;
}
