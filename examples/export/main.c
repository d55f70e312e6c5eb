/* Runs an exported model, on OpenMP's threads where the compiler has them:
 *
 *     dnnjit export model.py:classify 32x64 --threads 4
 *     cc -fopenmp -I. main.c classify.o -o classify && ./classify
 */
#include <stdio.h>

#include "classify.h"

enum { ROWS = 32, FEATURES = 64, CLASSES = 10 };

static void parallel_for(void *context, int64_t count, void (*body)(void *job, int64_t i), void *job) {
    (void)context;
#ifdef _OPENMP
#pragma omp parallel for num_threads(CLASSIFY_THREADS)
#endif
    for (int64_t i = 0; i < count; i++) body(job, i);
}

int main(void) {
    static float x[ROWS][FEATURES], probabilities[ROWS][CLASSES];
    static char scratchpad[CLASSIFY_SCRATCHPAD_BYTES + 1];
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < FEATURES; j++) x[i][j] = (float)((i + 1) * j % 7 - 3);

    int status = classify(x[0], probabilities[0], scratchpad, sizeof scratchpad, parallel_for, NULL);
    if (status != DNNJIT_SUCCESS) {
        fprintf(stderr, "classify gave status %d\n", status);
        return 1;
    }
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < CLASSES; j++) printf("%.6f%c", probabilities[i][j], j + 1 < CLASSES ? ' ' : '\n');
    return 0;
}
