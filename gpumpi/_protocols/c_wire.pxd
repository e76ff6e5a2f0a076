cdef extern from "gpumpi/_protocols/wire.h":
    enum: HELLO, ACCEPT, READY, RELEASE, REFUSE
    enum: WIRE_VERSION, TOKEN_SIZE, LETTER_RECORDS
    ctypedef struct RegionRecord:
        long long identity, address, size, gpu, lasting
        char handle[64]
    ctypedef struct Record:
        short kind, protocol, flag, placed
        long long transfer, chunk, offset, length, where
        RegionRecord region
    ctypedef struct Records:
        Record records[26]
    ctypedef struct Token:
        long long key[2]
        long long sender, transfer, size, wants_accept, failed
        Record first
