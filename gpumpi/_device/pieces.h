/* Lists of pieces on the host: selecting a range of bytes, and moving it with the CPU. */
#ifndef GPUMPI_PIECES_H
#define GPUMPI_PIECES_H

#include <stdlib.h>
#include <string.h>

#include "kernels/piece.h"

typedef struct {
    Piece *items;
    i64 count, capacity;
    i64 bytes, longest; /* of all pieces, and of one */
    i64 stretches;      /* about how many there are in those that are not contiguous */
    int scattered;      /* some piece is not contiguous */
} Pieces;

static inline int is_contiguous(const Piece *piece) { return !piece->axes && !piece->runs; }
static inline i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
static inline void clear_pieces(Pieces *list) { list->count = list->bytes = list->longest = list->stretches = list->scattered = 0; }
static inline void free_pieces(Pieces *list) { free(list->items); }

static inline int same_pieces(const Pieces *one, const Pieces *other) {
    return one->count == other->count && one->bytes == other->bytes && !memcmp(one->items, other->items, one->count * sizeof(Piece));
}

/* These return 0 if memory ran out. */
static inline int reserve_pieces(Pieces *list, i64 count) {
    Piece *items = (Piece *)realloc(list->items, (count + 1) * sizeof(Piece));
    if (items) list->items = items, list->capacity = count + 1;
    return items != NULL;
}

static inline int append_range(Pieces *list, const Piece *source, i64 skip, i64 length, i64 flat, int gather) {
    if (list->count == list->capacity && !reserve_pieces(list, 2 * list->capacity + 32)) return 0;
    Piece *piece = &list->items[list->count++];
    *piece = *source;
    piece->start += skip, piece->length = length, piece->flat = flat, piece->gather = gather;
    if (!is_contiguous(piece)) {
        i64 bits = piece->word | 16 | piece->base | flat | piece->start | length | piece->block;
        for (int axis = 0; axis < piece->axes; axis++) bits |= piece->strides[axis];
        piece->word = (int)(bits & -bits);
        list->stretches += length / piece->block * (piece->runs ? piece->run_count : 1);
        list->scattered = 1;
    }
    list->bytes += length;
    if (length > list->longest) list->longest = length;
    return 1;
}

static inline int append_message(Pieces *list, i64 parts, i64 count, i64 offset, i64 length, i64 flat, int gather) {
    i64 count_before = list->count, bytes_before = list->bytes;
    for (const Piece *part = part_at((const Piece *)parts, count, offset); length; part++) {
        i64 skip = offset - part->flat, taken = smaller(part->length - skip, length);
        if (!append_range(list, part, skip, taken, flat, gather)) return list->count = count_before, list->bytes = bytes_before, 0;
        offset += taken, flat += taken, length -= taken;
    }
    return 1;
}

static inline void move_stretch(i64 array, i64 flat, i64 length, int gather) {
    void *to = (void *)(gather ? flat : array), *from = (void *)(gather ? array : flat);
    if (length == 8) memcpy(to, from, 8); /* inlined, for the commonest element of a strided view */
    else memmove(to, from, length);
}

static inline void move_range_on_host(const Piece *piece, i64 at, i64 length, i64 flat, int gather) {
    while (length) {
        i64 stretch = length, array = is_contiguous(piece) ? piece->base + at : locate(piece, at, &stretch);
        i64 repeats = 1;
        /* Along the innermost axis the next address needs no division. */
        if (piece->axes && stretch == piece->block && stretch < length)
            repeats = smaller(piece->shape[0] - at / stretch % piece->shape[0], length / stretch);
        stretch = smaller(stretch, length);
        for (i64 i = 0; i < repeats; i++) move_stretch(array + i * piece->strides[0], flat + i * stretch, stretch, gather);
        at += repeats * stretch, flat += repeats * stretch, length -= repeats * stretch;
    }
}

static inline void move_message_on_host(i64 parts, i64 count, i64 offset, i64 length, i64 flat, int gather) {
    for (const Piece *part = part_at((const Piece *)parts, count, offset); length; part++) {
        i64 skip = offset - part->flat, taken = smaller(part->length - skip, length);
        move_range_on_host(part, part->start + skip, taken, flat, gather);
        offset += taken, flat += taken, length -= taken;
    }
}

#endif
