/* The wire format. Any change here needs a new WIRE_VERSION. */
#ifndef GPUMPI_WIRE_H
#define GPUMPI_WIRE_H

typedef struct {
    long long identity, address, size;
    long long gpu; /* its GPU's identity; 0 for a host segment */
    long long lasting;
    char handle[64];
} RegionRecord;

enum {
    HELLO,   /* to the ranks of the node: I use the GPU `region.gpu`; `flag`: under MPS */
    ACCEPT,  /* to the sender: the receive is ready; `flag`: put the data at `where` in `region` */
    READY,   /* to the receiver: a chunk can be fetched; `flag`: the sender failed to read it */
    RELEASE, /* to the sender: the chunk has been fetched */
    REFUSE,  /* to the sender: offer that chunk another way; `flag`: and all later ones; the reason is in `region.handle` */
};

/* What travels on the private communicator. */
typedef struct {
    short kind, protocol, flag, placed;
    long long transfer, chunk, offset, length;
    long long where; /* the protocol's own: an offset in the region, or a tag */
    RegionRecord region;
} Record;

/* What travels on the user's communicator in place of a device message's payload. Its length is a
 * multiple of 32, so that it is whole elements of any type, and one that payloads seldom have. */
typedef struct {
    long long key[2]; /* random for each job, so that no payload is taken for a token */
    long long sender; /* rank in COMM_WORLD */
    long long transfer, size;
    long long wants_accept; /* the sender copies nothing until the receiver is ready */
    long long failed;       /* there is no transfer: the sender could not read its buffer */
    Record first;           /* the READY of its first chunk, if that has a length */
    long long unused[2];
} Token;

_Static_assert(sizeof(Token) == 224, "a token is a multiple of 32 bytes");

/* A letter stays under 4 KiB, up to which every MPI library sends without a handshake. */
enum { WIRE_VERSION = 1, TOKEN_SIZE = sizeof(Token), LETTER_RECORDS = 26 };

typedef struct {
    Record records[LETTER_RECORDS];
} Records;

#endif
