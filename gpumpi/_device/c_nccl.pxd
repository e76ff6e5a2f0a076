from gpumpi._device.c_pieces cimport i64

cdef extern from "gpumpi/_device/nccl.h" nogil:
    int invoke_nccl(i64 context, i64 function, i64 a, i64 b, i64 c, i64 d, i64 e, i64 f, i64 g, i64 h)
