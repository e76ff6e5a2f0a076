/* What the host and the copy kernel both know about a copy. Valid as C and as CUDA. */
#ifndef GPUMPI_PIECE_H
#define GPUMPI_PIECE_H

#ifdef __CUDACC__
#define GPUMPI_INLINE static __device__ __forceinline__
#else
#define GPUMPI_INLINE static inline
#endif

/* The memory at an address. An emulated GPU defines this to check the access. */
#ifndef REACH
#define REACH(Type, address, bytes) ((Type *)(address))
#endif

typedef long long i64;
typedef unsigned long long u64;

enum { MAX_AXES = 4 };

/* One stretch of an irregular element. A table ends with a run that only marks the total. */
typedef struct {
    i64 packed; /* bytes of the element that come before this run */
    i64 offset; /* from the element's address */
} Run;

/* A range of a layout's bytes, in packing order, and the flat memory that it goes to or comes from. */
typedef struct {
    i64 base;   /* address of the first element */
    i64 flat;   /* address of packed byte `start` */
    i64 start;
    i64 length;
    i64 block;  /* bytes in one element */
    i64 runs;   /* address of the element's runs; 0 if the element is one stretch */
    int run_count;
    int axes;
    int word;   /* a power of two up to 16 that divides every address and length */
    int gather; /* from the layout to flat memory, or else the other way */
    i64 shape[MAX_AXES]; /* innermost axis first */
    i64 strides[MAX_AXES];
} Piece;

/* A piece whose both ends are contiguous, in a fifth of the space. */
typedef struct {
    i64 to, from, length;
} Span;

/* The start of the kernel's argument. The table's first `shorts` entries get a block each, which fill the
 * first rows of the grid. Each further entry gets a row. */
typedef struct {
    i64 table;     /* address of the table; 0 if it follows in the argument, which is quicker to read */
    i64 flag;      /* address of a pinned word that is set to 1 when every byte has landed, or 0 */
    unsigned short shorts;
    char counter;  /* which count of finished blocks to use: one for each stream and graph */
    char spans;    /* the entries are spans, or else pieces */
} Launch;

/* No block is started for less than this for each of its threads. */
enum { BYTES_FOR_A_THREAD = 16 };

GPUMPI_INLINE unsigned rows_of_shorts(unsigned shorts, unsigned width) { return (shorts + width - 1) / width; }

/* An argument may take 4 KiB, but all of it is copied at each launch: hence a short form. */
enum { FEW_WORDS = sizeof(Piece) / 8, MANY_WORDS = 496, COUNTERS = 32 };

typedef struct {
    Launch launch;
    i64 words[FEW_WORDS];
} FewEntries;

typedef struct {
    Launch launch;
    i64 words[MANY_WORDS];
} ManyEntries;

enum { SPAN_WORDS = sizeof(Span) / 8, WAITING = 1, COPIED, GONE };

/* Pinned memory through which the host gives a span to the standby kernel. The kernel acts once no
 * word of the span is 0, so they may arrive in any order. Negative ones dismiss it. */
typedef struct {
    volatile i64 span[SPAN_WORDS];
    i64 rest_of_cache_line[16 - SPAN_WORDS];
    volatile unsigned state;
    i64 rest_of_its_line[15];
    Piece layout; /* of the whole receive buffer; written before the launch */
} Mailbox;

/* A message is a row of parts, each of which keeps its offset in the message in `flat`. */
GPUMPI_INLINE const Piece *part_at(const Piece *parts, i64 count, i64 offset) {
    while (count > 1) {
        i64 half = count / 2;
        if (parts[half].flat <= offset) parts += half, count -= half;
        else count = half;
    }
    return parts;
}

/* The address of packed byte `at`; `*stretch` gets how many bytes lie contiguous from there. */
GPUMPI_INLINE i64 locate(const Piece *piece, i64 at, i64 *stretch) {
    i64 element = at / piece->block, within = at - element * piece->block;
    i64 address = piece->base;
    for (int axis = 0; axis + 1 < piece->axes; axis++) {
        i64 outer = element / piece->shape[axis];
        address += (element - outer * piece->shape[axis]) * piece->strides[axis];
        element = outer;
    }
    if (piece->axes) address += element * piece->strides[piece->axes - 1];
    if (!piece->runs) {
        *stretch = piece->block - within;
        return address + within;
    }
    const Run *runs = REACH(const Run, piece->runs, sizeof(Run));
    int low = 0, high = piece->run_count;
    while (high - low > 1) {
        int middle = low + (high - low) / 2;
        if (runs[middle].packed <= within) low = middle;
        else high = middle;
    }
    *stretch = runs[low + 1].packed - within;
    return address + runs[low].offset + (within - runs[low].packed);
}

#endif
