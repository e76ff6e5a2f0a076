#include "driver.h"

/* Any of NCCL's calls that queue work. Each takes up to eight integers or pointers. */
static inline int invoke_nccl(i64 context, i64 function, i64 a, i64 b, i64 c, i64 d, i64 e, i64 f, i64 g, i64 h) {
    BESIDE_CAPTURES(context, ((int (*)(i64, i64, i64, i64, i64, i64, i64, i64))function)(a, b, c, d, e, f, g, h));
}
