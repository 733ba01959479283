/* Runs exported networks as a file of jobs says, in C or C++: see c_programs.py. Every buffer lies
 * against a guard page. Usage: program JOBS RESULTS */
#define _DEFAULT_SOURCE 1
#include <fenv.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

typedef struct {
    int (*is_supported)(void);
    size_t (*state_size)(int64_t);
    size_t (*scratch_size)(int64_t, int64_t);
    void (*reset)(void *, int64_t);
    int (*run)(char **, int64_t, int64_t); /* the sequences, the state and the scratch */
    size_t itemsize;
    int inputs, sequences;
    size_t widths[8];
} Network;

#include "networks.h"

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

enum { PAGE = 65536 };
static FILE *jobs, *results;

/* Poisoned. It ends at a guard page, or starts `shift` bytes after one. */
static char *guarded(size_t size, int at_end, size_t shift) {
    size_t room = (size + shift) / PAGE * PAGE + PAGE;
#ifdef _WIN32
    char *start = (char *)VirtualAlloc(0, room + 2 * PAGE, MEM_RESERVE, PAGE_NOACCESS) + PAGE;
    CHECK(VirtualAlloc(start, room, MEM_COMMIT, PAGE_READWRITE));
#else
    char *start = (char *)mmap(0, room + 2 * PAGE, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    CHECK(!mprotect(start, room, PROT_READ | PROT_WRITE));
#endif
    memset(start, 0xFF, room);
    return at_end ? start + room - size : start + shift;
}

static int64_t number(void) {
    int64_t value;
    return fread(&value, 8, 1, jobs) ? value : -1;
}

/* These must write nothing, or the results will show it. */
static void make_bad_calls(const Network *net, char **arrays, int64_t steps, int64_t batch) {
    int64_t most = INT32_MAX;
    int64_t sizes[][2] = {{-1, 1}, {1, -1}, {most + 1, 1}, {most, most}, {INT64_MIN, INT64_MIN}};
    for (int i = 0; i < 5; i++) {
        CHECK(net->run(arrays, sizes[i][0], sizes[i][1]) == 1);
        CHECK(net->scratch_size(sizes[i][0], sizes[i][1]) == 0);
    }
    CHECK(net->state_size(-1) == 0);
    net->reset(arrays[net->sequences], -1);
    net->reset(0, batch);
    for (int i = 0; i < net->sequences + 2; i++) {
        char *own = arrays[i];
        arrays[i] = 0;
        CHECK(net->run(arrays, steps, batch) == 2);
        CHECK(net->run(arrays, 0, batch) == 0);
        for (int other = 0; other < net->sequences + 2; other++) {
            arrays[i] = other == i ? 0 : arrays[other] + 3;
            if (other != i && (i >= net->inputs || other >= net->inputs))
                CHECK(net->run(arrays, steps, batch) == 3);
        }
        arrays[i] = own;
    }
}

static void run_job(const Network *net) {
    int64_t batch = number(), most_steps = number(), most_batch = number(), calls = number();
    size_t state_bytes = net->state_size(batch) * net->itemsize;
    char *arrays[10], *state = guarded(state_bytes, 1, 0);
    net->reset(state, batch);
    for (int call = 0; call < calls; call++) {
        int64_t steps = number();
        size_t rows = steps * batch * net->itemsize, scratch = net->scratch_size(steps, batch);
        CHECK(scratch <= net->scratch_size(most_steps, most_batch));
        for (int i = 0; i < net->sequences; i++) {
            size_t size = rows * net->widths[i];
            arrays[i] = guarded(size, call % 2, 0);
            if (i < net->inputs) CHECK(fread(arrays[i], 1, size, jobs) == size);
        }
        state = (char *)memcpy(guarded(state_bytes, call % 2, 0), state, state_bytes);
        arrays[net->sequences] = state;
        arrays[net->sequences + 1] = guarded(scratch, call % 3 == 0, call * 37 % 64);
        if (steps) make_bad_calls(net, arrays, steps, batch);

        volatile float tiny = 1e-37f;
        fesetround(FE_UPWARD);
        feclearexcept(FE_ALL_EXCEPT);
        CHECK(net->run(arrays, steps, batch) == 0);
        CHECK(!fetestexcept(FE_ALL_EXCEPT));
        CHECK(tiny / 1024 > 0 && 1 + tiny > 1); /* no flushing, and still upward */
        fesetround(FE_TONEAREST);
        for (int i = net->inputs; i < net->sequences; i++)
            fwrite(arrays[i], 1, rows * net->widths[i], results);
    }
    fwrite(state, 1, state_bytes, results);
}

int main(int count, char **words) {
    CHECK(count == 3 && (jobs = fopen(words[1], "rb")) && (results = fopen(words[2], "wb")));
    for (size_t i = 0; i < sizeof networks / sizeof *networks; i++)
        printf("%d", networks[i].is_supported());
    for (int64_t index; (index = number()) >= 0;) run_job(&networks[index]);
    return fclose(results);
}
