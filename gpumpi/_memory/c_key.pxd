cdef extern from "gpumpi/_memory/key.h":
    ctypedef struct RegionKey:
        long long identity, address, size, gpu
        int lasting, is_virtual
        char handle[64]
