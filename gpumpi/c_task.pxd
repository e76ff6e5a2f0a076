cdef extern from "gpumpi/_task.h" nogil:
    ctypedef struct Envelope:
        pass
    long long nanoseconds()
    long long address_of(...)
