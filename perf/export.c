/* Prints the least nanoseconds a sample of net_run, for each length of call on the command line,
 * after the number of rounds. The lengths take turns, and must give the same bits. */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "net.h"

enum { SAMPLES = 4096, MOST_LENGTHS = 16 };
static float x[SAMPLES][net_X_WIDTH], y[SAMPLES][net_Y_WIDTH], first_y[SAMPLES][net_Y_WIDTH];
static float state[net_STATE_WIDTH];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * time.tv_sec + time.tv_nsec;
}

int main(int count, char **words) {
    double least[MOST_LENGTHS] = {0};
    void *scratch = malloc(net_scratch_size(SAMPLES, 1));
    if (count > MOST_LENGTHS || !scratch || !net_is_supported()) return 2;
    for (int t = 0; t < SAMPLES; t++)
        for (int c = 0; c < net_X_WIDTH; c++) x[t][c] = rand() / (float)RAND_MAX - 0.5f;
    for (int round = 0; round < atoi(words[1]); round++)
        for (int i = 2; i < count; i++) {
            int steps = atoi(words[i]), error = 0;
            net_reset(state, 1);
            double start = now();
            for (int t = 0; t < SAMPLES; t += steps)
                error |= net_run(x[t], y[t], state, steps, 1, scratch);
            double each = (now() - start) / SAMPLES;
            if (!round || each < least[i]) least[i] = each;
            if (!round && i == 2) memcpy(first_y, y, sizeof y);
            if (error || memcmp(first_y, y, sizeof y)) return 1;
        }
    for (int i = 2; i < count; i++) printf("%f\n", least[i]);
    return 0;
}
