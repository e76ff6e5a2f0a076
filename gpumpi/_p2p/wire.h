/* The wire format. Any change here needs a new WIRE_VERSION. */
#ifndef GPUMPI_WIRE_H
#define GPUMPI_WIRE_H

#include <stddef.h>
#include <string.h>

#include "gpumpi/_memory/key.h"

enum {
    HELLO,   /* to the ranks of the node: I use the GPU `region.gpu`, where `region` is a test pattern; `flag`: under MPS */
    ACCEPT,  /* to the sender: the receive is ready; `flag`: put the data at `where` in `region` */
    READY,   /* to the receiver: a chunk can be fetched; `flag`: the sender failed to read it */
    RELEASE, /* to the sender: the chunk has been fetched */
    REFUSE,  /* to the sender: offer that chunk another way; `flag` is one of those below; the reason is in `region.handle` */
    UNMAP,   /* to the ranks of the node: close my region whose identity is `where` */
    TRUNCATED,  /* to all: one of my receives was too short, so send me a copy of each token that is under way */
    TOKEN_HALF, /* half number `flag` of such a copy, from `transfer` on */
    /* On the call number `chunk` of the communicator whose name is `transfer`: */
    VOTE,    /* in step `where`, the least vote so far is `offset`, and the greatest `length` */
    MEMBER,  /* its rank `where` has the number `offset` for the team */
    VETO,    /* it has been declined */
};

enum { REFUSED_CHUNK, REFUSED_REGION, REFUSED_PROTOCOL };

/* What a control message is made of. */
typedef struct {
    short kind, protocol;
    char flag, placed, has_region; /* in a control message, `region` is left out unless it is there */
    long long transfer, chunk, offset, length;
    long long where; /* the protocol's own: an offset in the region, or a tag */
    RegionKey region;
} WireRecord;

/* What travels on the user's communicator in place of a device message's payload. Its length is a
 * multiple of 32, so that it is whole elements of any type, and one that payloads seldom have. */
typedef struct {
    long long key[2]; /* random for each job, so that no payload is taken for a token */
    long long sender; /* rank in COMM_WORLD */
    long long transfer, size;
    long long wants_accept; /* the sender copies nothing until the receiver is ready */
    long long failed;       /* there is no transfer: the sender could not read its buffer */
    WireRecord first;       /* the READY of its first chunk, if that has a length */
    long long serial;       /* among its sender's */
    long long seal;         /* by which the receiver tells that the library has written all of it */
} Token;

_Static_assert(sizeof(Token) == 224, "a token is a multiple of 32 bytes");
_Static_assert(sizeof(Token) / 2 <= sizeof(WireRecord) - offsetof(WireRecord, transfer), "half of one fits a record");

/* A control message stays under 4 KiB, up to which every MPI library sends without a handshake. */
enum { WIRE_VERSION = 11, TOKEN_SIZE = sizeof(Token), CONTROL_SIZE = 4000, ALWAYS_EAGER = 4096 };

static inline long long seal_of(const Token *token, long long receiver) {
    unsigned long long seal = receiver, word;
    for (size_t at = 0; at < offsetof(Token, seal) / 8; at++) {
        memcpy(&word, (const char *)token + 8 * at, 8);
        seal += (word ^ word >> 31) * (2 * at + 0x9E3779B97F4A7C15);
    }
    return seal;
}

typedef struct {
    _Alignas(WireRecord) char bytes[CONTROL_SIZE];
} Records;

static inline long long record_size(const WireRecord *record) {
    return record->has_region ? sizeof(WireRecord) : offsetof(WireRecord, region);
}

/* These return the offset of the next record. */
static inline long long write_record(Records *message, long long offset, const WireRecord *record) {
    memcpy(message->bytes + offset, record, record_size(record));
    return offset + record_size(record);
}

static inline long long read_record(const Records *message, long long offset, WireRecord *record) {
    long long size = record_size((const WireRecord *)(message->bytes + offset));
    memcpy(record, message->bytes + offset, size);
    return offset + size;
}

#endif
