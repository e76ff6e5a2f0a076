/* The clock, and room for an MPI_Status of any library. */
#ifndef GPUMPI_TASK_H
#define GPUMPI_TASK_H

#include <time.h>

typedef struct {
    long long words[4];
} Envelope;

static inline long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

#define address_of(variable) ((long long)&(variable))

#endif
