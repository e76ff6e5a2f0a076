/* What every caller of the MPI library reaches first. All arguments are integers or pointers, so table.py's names and
 * positions serve every ABI. A call stays in C unless its communicator's entry says that gpumpi is holding something back. */
#include <Python.h>

#include "gpumpi/_boundary/c/redirect.h"
#include "gpumpi/_core/presence.h"
#include "gpumpi/_core/registry.h"

/* As in table.py. */
enum { OTHER, OWN, SELF_TEST, INIT, FINALIZE, COLLECTIVE, BARRIER, CONSTRUCTOR, GROUP_CONSTRUCTOR, COMM_FREE, TYPE_FREE,
       OBJECT_FREE, RECEIVE, MATCHED_RECEIVE, PROBE, PERSISTENT, START, COMPLETE, REQUEST_FREE, CANCEL, TYPE_COMMIT, GET_INFO };
enum { WAITS = 1, ORDERED = 2, NONBLOCKING = 4, SENDS = 8, WIDE = 16, TESTS = 32, MATCHES = 64, MANY = 128, ANY = 256,
       SOME = 512, PEEKS = 1024, CONVERTED = 2048, CALLS_BACK = 4096, LASTING = 8192, ADDRESSES = 16384 };
enum { MOST_ARGUMENTS = 12, MOST_FUNCTIONS = 768, FEW = 16 };

#define PARAMETERS i64 a, i64 b, i64 c, i64 d, i64 e, i64 f, i64 g, i64 h, i64 i, i64 j, i64 k, i64 l
typedef int (*Function)(PARAMETERS);

typedef struct {
    int kind, flags;
    int comm, buffer, result, last; /* positions; negative if it has no such argument */
    int arrays;                     /* a bit for the position of each buffer */
} Shape;

typedef struct {
    i64 words[MOST_ARGUMENTS];
} CallArguments;

static Redirection functions[MOST_FUNCTIONS];
static Shape shapes[MOST_FUNCTIONS];

/* The library's own functions come first, in the order of table.py's `HELPERS`. */
static struct {
    int (*get_count)(i64 status, i64 datatype, int *count);
    int (*set_elements)(i64 status, i64 datatype, i64 count);
    int (*error_class)(int code, int *kind);
    int (*call_errhandler)(i64 comm, int code);
    int (*type_contiguous)(int count, i64 datatype, i64 *made), (*type_commit)(i64 *datatype), (*type_free)(i64 *datatype);
    int (*comm_group)(i64 comm, i64 *group), (*group_size)(i64 group, int *size), (*group_free)(i64 *group);
    int (*translate_ranks)(i64 group, int count, const int *ranks, i64 other, int *translated);
    int (*start)(i64 request), (*get_status)(i64 request, int *done, i64 status);
    int (*test_any)(int count, i64 requests, i64 index, int *done, i64 status);
    int (*test_some)(int count, i64 requests, i64 found, i64 indices, i64 statuses), (*request_free)(i64 *request);
    int (*true_extent)(i64 datatype, i64 *lowest, i64 *extent);
    int (*info_get)(i64 info, const char *key, int most, char *value, int *found);
    int (*info_set)(i64 info, const char *key, const char *value);
    int (*pointer_attributes)(unsigned count, const int *which, void **values, i64 address); /* NULL without a driver */
    i64 heap; /* where it begins */
    i64 handle_size, status_size, error_field, byte, comm_null, request_null;
    i64 other_error, in_status, pending, truncated, bad_arguments; /* the last has a bit for each such class of errors */
    i64 main_thread;
    Tables *tables;
    Presence *presence;
    const i64 *outstanding;
    PyObject *handlers; /* NULL until the wrappers are in place */
    i64 self_tests;
    Segment mpi4py; /* its code, which has device memory only where that is meant for the library */
    int has_device_datatypes;
    int is_closed; /* the job has ended, but the callbacks of `COMM_SELF` may still pass device memory */
} boundary;

enum { LIBRARY = 1, PROFILER };
static __thread int inside; /* whose function this thread's innermost call has gone to, if it is in one */

static inline void configure(int index, i64 value) { ((i64 *)&boundary)[index] = value; }
static inline i64 as_handle(i64 word) { return boundary.handle_size == 4 ? (unsigned)word : word; }
static inline i64 load_handle(i64 at) { return boundary.handle_size == 4 ? *(unsigned *)at : *(i64 *)at; }
static inline void store_handle(i64 at, i64 handle) { memcpy((void *)at, &handle, boundary.handle_size); }
static inline int is_ignored(i64 status) { return (unsigned long long)status < 4096; } /* it is 0 or 1 */
static inline int *error_of(i64 status) { return (int *)status + boundary.error_field; }

static inline PyObject *interned(PyObject **kept, const char *text) { return *kept ? *kept : (*kept = PyUnicode_InternFromString(text)); }

/* What the method returns, or minus the error code that it has raised. No signal handler runs meanwhile, since C cannot be
 * told of its exception. */
static __attribute__((noinline)) i64 call_handler(PyObject **name, const char *method, const char *format, ...) {
    static PyObject *call;
    PyObject *kind, *error, *traceback;
    if (!Py_IsInitialized()) return 0; /* the library may be finalized after Python */
    PyGILState_STATE before = PyGILState_Ensure();
    PyErr_Fetch(&kind, &error, &traceback);
    int is_main = (i64)PyThread_get_thread_ident() == boundary.main_thread;
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    boundary.presence->deaf += is_main;
    PyObject *result = arguments && interned(&call, "call") && interned(name, method) ? PyObject_CallMethodObjArgs(boundary.handlers, call, *name, arguments, NULL) : NULL;
    boundary.presence->deaf -= is_main;
    i64 value = result ? PyLong_AsLongLong(result) : -boundary.other_error;
    if (PyErr_Occurred()) PyErr_WriteUnraisable(NULL);
    Py_XDECREF(arguments);
    Py_XDECREF(result);
    PyErr_Restore(kind, error, traceback);
    PyGILState_Release(before);
    return value;
}

/* Each caller keeps its method's name, since Python finds only an interned one quickly. */
#define call_python(...) ({ static PyObject *name; call_handler(&name, __VA_ARGS__); })

/* As the library would with an error of its own. */
static int report(i64 comm, i64 outcome) {
    if (outcome < 0 && comm) boundary.call_errhandler(comm, -outcome);
    return outcome < 0 ? -outcome : 0;
}

/* The caller's GIL is let go of only if another rank may need the progress thread, since the caller does not expect that. */
static inline PyThreadState *yield_gil(void) {
    if (!boundary.handlers || boundary.is_closed || !(*boundary.outstanding || boundary.presence->busy || boundary.tables->active || boundary.tables->is_asked))
        return NULL;
    PyThreadState *holder = _PyThreadState_UncheckedGet();
    return holder && holder == PyGILState_GetThisThreadState() ? PyEval_SaveThread() : NULL;
}

/* A profiler's own calls go past it. What an attribute's callback calls is the program's again. */
static int forward(int index, const i64 *x) {
    int *own = &inside, outer = *own, kind = shapes[index].kind;
    uintptr_t target = outer ? functions[index].library : functions[index].top;
    PyThreadState *holder = shapes[index].flags & WAITS ? yield_gil() : NULL;
    *own = target != functions[index].library ? PROFILER : kind == COMM_FREE || kind == TYPE_FREE || shapes[index].flags & CALLS_BACK ? 0 : LIBRARY;
    int code = ((Function)target)(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11]);
    *own = outer;
    if (holder) PyEval_RestoreThread(holder);
    return code;
}

static inline void wake_if_lively(void) {
    if (boundary.tables->lively) note_departure(boundary.presence);
}

static int class_of(int code) {
    int kind = 0;
    return code && !boundary.error_class(code, &kind) ? kind : 0;
}

static int is_bad_argument(int code) { return class_of(code) < 63 && boundary.bad_arguments >> class_of(code) & 1; }

#include "gpumpi/_boundary/c/collectives.h"
#include "gpumpi/_boundary/c/messages.h"
#include "gpumpi/_boundary/c/requests.h"
#include "gpumpi/_boundary/c/device_calls.h"

static int dispatch(int index, i64 *x) {
    const Shape *shape = shapes + index;
    int kind = shape->kind, code;
    /* Whoever ends a request or a communicator, its record must go. */
    int is_of_requests = kind == COMPLETE || kind == REQUEST_FREE || kind == START || kind == CANCEL;
    if (!boundary.handlers || kind == OWN || (boundary.is_closed && !is_of_requests) || (inside && !is_of_requests && kind != COMM_FREE) ||
        (inside == PROFILER && (kind == START || kind == CANCEL)))
        return forward(index, x);
    i64 comm = shape->comm < 0 ? 0 : kind != COMM_FREE ? as_handle(x[shape->comm]) : x[0] ? load_handle(x[0]) : 0, outcome;
    CommEntry *entry = comm ? find_entry(boundary.tables, comm) : NULL;
    if (entry && shape->flags & ORDERED && LOAD(entry->undecided) && boundary.tables->in_turn != (i64)PyThread_get_thread_ident()) {
        if (shape->flags & NONBLOCKING && !(shape->flags & CONVERTED))
            return report(comm, call_python("defer", "(LiL)", comm, index, (i64)x));
        if ((outcome = call_python("settle", "(Li)", comm, kind == BARRIER)) < 0) return report(comm, outcome);
    }
    if (kind != PERSISTENT && shape->flags & SENDS && (code = follow_held_sends(comm, entry))) return code;
    switch (kind) {
    case COLLECTIVE: return count_collective(index, x, entry);
    case BARRIER: return count_barrier(index, x, entry);
    case CONSTRUCTOR:
    case GROUP_CONSTRUCTOR: return construct(index, x, entry);
    case COMM_FREE: return free_comm(index, x, entry, comm);
    case RECEIVE: return boundary.tables->watching ? receive(index, x, entry) : forward(index, x);
    case MATCHED_RECEIVE: return receive_matched(index, x);
    case PROBE: return probe(index, x, entry);
    case PERSISTENT: return make_persistent(index, x);
    case START: return start_requests(index, x);
    case COMPLETE: return complete(index, x);
    case REQUEST_FREE: return free_request(index, x);
    case CANCEL: return cancel_request(index, x);
    case TYPE_COMMIT: return commit_datatype(index, x);
    case GET_INFO: return name_memory_kinds(index, x);
    case TYPE_FREE:
    case OBJECT_FREE:
        if (x[0] && LOAD(boundary.tables->behind) && call_python("put_off", "(iL)", index, x[0]) > 0) return 0;
        if (x[0] && kind == TYPE_FREE) keep_datatype(load_handle(x[0]));
        return forward(index, x);
    case INIT: return (code = forward(index, x)) ? code : report(0, call_python("start", "()"));
    case FINALIZE: call_python("stop", "()");
    }
    return forward(index, x);
}

/* A function with fewer arguments leaves the rest undefined, which is harmless: they lie in its caller's frame. It is
 * flattened because each frame around a call that enters the kernel costs a mispredicted return. */
static __attribute__((noinline, flatten)) int enter(PARAMETERS, int index, uintptr_t caller) {
    i64 x[MOST_ARGUMENTS] = {a, b, c, d, e, f, g, h, i, j, k, l}, outcome;
    const Shape *shape = shapes + index;
    int memory;
    if (shape->kind == SELF_TEST && boundary.self_tests < 2 && !boundary.self_tests++) boundary.mpi4py = segment_around(caller);
    if (shape->arrays && boundary.pointer_attributes && caller - boundary.mpi4py.start >= boundary.mpi4py.size &&
        (memory = memory_of(shape, x)) && boundary.handlers && inside != PROFILER && (outcome = call_on_device(index, x, memory)))
        return outcome < 0 ? -outcome : 0;
    return dispatch(index, x);
}

/* Their numbers are octal. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define FOUR_ROWS(X, n, a, b, c, d) SIXTY_FOUR(X, n##a) SIXTY_FOUR(X, n##b) SIXTY_FOUR(X, n##c) SIXTY_FOUR(X, n##d)
#define ALL(X) FOUR_ROWS(X, 00, 0, 1, 2, 3) FOUR_ROWS(X, 00, 4, 5, 6, 7) FOUR_ROWS(X, 01, 0, 1, 2, 3)
#define DEFINE(n) static int wrapper_##n(PARAMETERS) { return enter(a, b, c, d, e, f, g, h, i, j, k, l, n, (uintptr_t)__builtin_return_address(0)); }
#define NAME(n) wrapper_##n,
ALL(DEFINE)
static const Function wrappers[MOST_FUNCTIONS] = {ALL(NAME)};

/* Returns the address of its wrapper. */
static inline i64 add_function(int index, const char *name, i64 top, i64 library, Shape shape) {
    snprintf(functions[index].name, sizeof functions[index].name, "%s", name);
    functions[index].top = top, functions[index].library = library, shapes[index] = shape;
    return functions[index].wrapper = (uintptr_t)wrappers[index];
}

static inline void set_handlers(PyObject *handlers) { boundary.handlers = Py_NewRef(handlers); }
