// Makes a llama.cpp process take the time of a GPU while it leaves the CPU idle. It is loaded with LD_PRELOAD.
//
// A graph is not computed. Its duration is estimated from its tensor shapes, the process sleeps for that long, and the
// graph's outputs and KV cache rows are filled with random data. The cost of attention is not modelled.
//
// GPU_LOCK           a file that all processes of one host share, so that its GPU runs one graph at a time
// GPU_GBPS           memory bandwidth
// GPU_TFLOPS         effective arithmetic rate
// GPU_EXPERT_SCALE   each expert, or dense FFN, counts as this many times its size
// GPU_RESIDENT_ROWS  the number of rows of each KV cache tensor that the first graph makes resident
// GPU_MIN_TOKEN_ID   no token with a lower ID is sampled
#define _GNU_SOURCE
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "ggml-backend-impl.h"
#include "ggml.h"

#pragma weak ggml_graph_n_nodes  // the library is also preloaded into processes that have no ggml
#pragma weak ggml_graph_node
#pragma weak ggml_nbytes
#pragma weak ggml_nelements

#define LAUNCH_SECONDS 2e-6
#define MIN_LOCKED_SECONDS 5e-5  // a shorter graph is the embedding lookup, which runs on the CPU
// A batch of n tokens reads n^BATCH_EXPONENT times one token's experts. The value is fitted to the batched results for
// gpt-oss-120b on a DGX Spark and an M2 Ultra, in llama.cpp's benches/ directory.
#define BATCH_EXPONENT 0.65
#define MAX_RESIDENT_FRACTION 0.64  // one conversation of the longest row, in each of several engines
#define NOISE_COUNT (1 << 22)
#define SUPPRESSED_LOGIT (-1e4f)

static double bytes_per_second, flops, expert_scale;
static int64_t resident_row_count, min_token_id;
static int lock_descriptor;
static float *noise;
static uint64_t random_state;

static void initialize(void) {
    bytes_per_second = atof(getenv("GPU_GBPS")) * 1e9;
    flops = atof(getenv("GPU_TFLOPS")) * 1e12;
    expert_scale = atof(getenv("GPU_EXPERT_SCALE"));
    resident_row_count = atoll(getenv("GPU_RESIDENT_ROWS"));
    min_token_id = atoll(getenv("GPU_MIN_TOKEN_ID"));
    lock_descriptor = open(getenv("GPU_LOCK"), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    random_state = getpid();
    noise = malloc(2 * NOISE_COUNT * sizeof(float));
    for (int index = 0; index < 2 * NOISE_COUNT; index++) noise[index] = 8 * (drand48() - drand48());
}

static char *align_down_to_page(char *address) { return address - (uintptr_t)address % getpagesize(); }

static int is_dense_ffn(const struct ggml_tensor *weights) {
    return strstr(weights->name, ".ffn_") && !strstr(weights->name, "gate_inp");
}

static double estimate_seconds(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    if (node->op == GGML_OP_NONE || (node->view_src && node->op != GGML_OP_SET_ROWS)) return 0;
    if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID) return LAUNCH_SECONDS;
    double byte_count = ggml_nbytes(weights), flop_count = 2.0 * weights->ne[0] * ggml_nelements(node);
    if (node->op == GGML_OP_MUL_MAT_ID) {
        const struct ggml_tensor *ids = node->src[2];
        byte_count *= fmin(1, ids->ne[0] * pow(ids->ne[1], BATCH_EXPONENT) / weights->ne[2]);
    }
    double scale = node->op == GGML_OP_MUL_MAT_ID || is_dense_ffn(weights) ? expert_scale : 1;
    return LAUNCH_SECONDS + (flop_count ? scale * fmax(byte_count / bytes_per_second, flop_count / flops) : 0);
}

static void fill_output(struct ggml_tensor *node) {
    if (node->type != GGML_TYPE_F32 || node->view_src) return;
    float *values = node->data;
    int64_t count = ggml_nelements(node);
    for (int64_t offset = 0; offset < count; offset += NOISE_COUNT) {
        int64_t length = count - offset < NOISE_COUNT ? count - offset : NOISE_COUNT;
        memcpy(values + offset, noise + lrand48() % NOISE_COUNT, length * sizeof(float));
    }
    if (strcmp(node->name, "result_output") || node->ne[0] <= min_token_id) return;
    for (int64_t offset = 0; offset < count; offset += node->ne[0]) {
        for (int64_t token = 0; token < min_token_id; token++) values[offset + token] = SUPPRESSED_LOGIT;
    }
}

static void *populate_range(void *argument) {
    const struct iovec *range = argument;
    madvise(range->iov_base, range->iov_len, MADV_POPULATE_WRITE);
    return NULL;
}

// Populates the start of a KV cache tensor, unless it is resident. The engine's warm-up graph does this during the
// load, so that restoring a conversation causes no page faults, as on a GPU. Two threads shorten the load.
static void populate_cache(const struct ggml_tensor *cache) {
    int64_t row_count = fmin(cache->ne[1] * MAX_RESIDENT_FRACTION, resident_row_count);
    char *start = align_down_to_page(cache->data);
    char *end = align_down_to_page((char *)cache->data + row_count * cache->nb[1]);
    unsigned char residency;
    if (start == end || mincore(end - getpagesize(), 1, &residency) || residency & 1) return;
    char *middle = align_down_to_page(start + (end - start) / 2);
    struct iovec first_half = {start, middle - start}, second_half = {middle, end - middle};
    pthread_t thread;
    if (pthread_create(&thread, NULL, populate_range, &first_half)) abort();
    populate_range(&second_half);
    pthread_join(thread, NULL);
}

// Writes splitmix64 output to the rows that `node` sets. Zeros or repeated noise would compress, unlike real state.
static void fill_cache_rows(struct ggml_tensor *node) {
    const struct ggml_tensor *indices = node->src[1];
    if (indices->type != GGML_TYPE_I64) return;  // other indices are results of skipped nodes
    populate_cache(node);
    for (int64_t index = 0; index < indices->ne[0]; index++) {
        uint64_t row_index = ((const int64_t *)indices->data)[index];
        if (row_index >= (uint64_t)node->ne[1]) continue;
        uint64_t *row = (uint64_t *)((char *)node->data + row_index * node->nb[1]);
        for (size_t word = 0; word < node->nb[1] / sizeof(uint64_t); word++) {
            uint64_t value = random_state += 0x9e3779b97f4a7c15;
            value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
            value = (value ^ value >> 27) * 0x94d049bb133111eb;
            row[word] = value ^ value >> 31;
        }
    }
}

// Skips host buffers, which no graph reads. Clearing would make the whole KV cache of every host resident.
void ggml_backend_buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    int is_host = buffer->buft->iface.is_host && buffer->buft->iface.is_host(buffer->buft);
    if (buffer->size && !is_host) buffer->iface.clear(buffer, value);
}

int ggml_graph_compute(struct ggml_cgraph *graph, void *plan) {
    if (!noise) initialize();
    prctl(PR_SET_TIMERSLACK, 1);
    int node_count = ggml_graph_n_nodes(graph);
    double seconds = 0;
    for (int index = 0; index < node_count; index++) seconds += estimate_seconds(ggml_graph_node(graph, index));

    if (seconds > MIN_LOCKED_SECONDS) flock(lock_descriptor, LOCK_EX);
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    long long nanoseconds = deadline.tv_nsec + (long long)(seconds * 1e9);
    deadline = (struct timespec){deadline.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    for (int index = 0; index < node_count; index++) {
        struct ggml_tensor *node = ggml_graph_node(graph, index);
        int is_last_layer_output = index >= node_count - 4 && !strncmp(node->name, "l_out", 5);
        if (node->op == GGML_OP_SET_ROWS) fill_cache_rows(node);
        if (index == node_count - 1 || is_last_layer_output || node->flags & GGML_TENSOR_FLAG_OUTPUT) fill_output(node);
    }
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL);
    flock(lock_descriptor, LOCK_UN);
    return GGML_STATUS_SUCCESS;
}
