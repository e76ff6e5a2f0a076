/* What another process needs in order to map a region. Part of the wire format. */
#pragma once

typedef struct {
    long long identity, address, size;
    long long gpu; /* its GPU's identity; 0 for a host segment */
    int lasting, is_virtual;
    char handle[64];
} RegionKey;
