/* Redirects the calls that one shared object makes of a function, through its table of imported addresses.
 * Handles travel in one register each, as in calls.h. */
#include <Python.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

/* Any function of up to three handles, integers or pointers. */
typedef int (*Blocking)(long long, long long, long long);

static Blocking originals[3];

static inline int without_gil(int index, long long first, long long second, long long third) {
    PyGILState_STATE before = PyGILState_Ensure(); /* most callers have let go of it already */
    PyThreadState *thread = PyEval_SaveThread();
    int code = originals[index](first, second, third);
    PyEval_RestoreThread(thread);
    PyGILState_Release(before);
    return code;
}

static int detour_0(long long a, long long b, long long c) { return without_gil(0, a, b, c); }
static int detour_1(long long a, long long b, long long c) { return without_gil(1, a, b, c); }
static int detour_2(long long a, long long b, long long c) { return without_gil(2, a, b, c); }

typedef struct {
    const char *path, *name;
    Blocking detour;
    int slots; /* that it has written */
} Redirection;

static inline int write_slot(uintptr_t slot, Blocking value, uintptr_t sealed_from, uintptr_t sealed_to) {
    uintptr_t page_size = getpagesize(), page = slot & -page_size;
    int sealed = page >= (sealed_from & -page_size) && page < (sealed_to & -page_size);
    if (sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE)) return 0;
    *(Blocking *)slot = value;
    if (sealed) mprotect((void *)page, page_size, PROT_READ);
    return 1;
}

static int redirect_in(struct dl_phdr_info *object, size_t size, void *argument) {
    Redirection *wanted = (Redirection *)argument;
    if (strcmp(object->dlpi_name, wanted->path)) return 0;
    uintptr_t base = object->dlpi_addr, sealed_from = 0, sealed_to = 0, dynamic[DT_JMPREL + 1] = {0};
    for (const ElfW(Phdr) *header = object->dlpi_phdr; header < object->dlpi_phdr + object->dlpi_phnum; header++) {
        if (header->p_type == PT_GNU_RELRO) sealed_from = base + header->p_vaddr, sealed_to = sealed_from + header->p_memsz;
        if (header->p_type != PT_DYNAMIC) continue;
        /* glibc has added the base to the addresses among these. */
        for (const ElfW(Dyn) *entry = (const ElfW(Dyn) *)(base + header->p_vaddr); entry->d_tag; entry++)
            if (entry->d_tag > 0 && entry->d_tag <= DT_JMPREL) dynamic[entry->d_tag] = entry->d_un.d_val;
    }
    if (dynamic[DT_SYMTAB] < base) return 1;
    /* The second table has the calls of an object that was built without a PLT. */
    const int tables[2][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (int table = 0; table < 2; table++) {
        const ElfW(Rela) *entries = (const ElfW(Rela) *)dynamic[tables[table][0]];
        for (size_t i = 0; i < dynamic[tables[table][1]] / sizeof *entries; i++) {
            const ElfW(Sym) *symbol = (const ElfW(Sym) *)dynamic[DT_SYMTAB] + ELF64_R_SYM(entries[i].r_info);
            if (!strcmp((const char *)dynamic[DT_STRTAB] + symbol->st_name, wanted->name))
                wanted->slots += write_slot(base + entries[i].r_offset, wanted->detour, sealed_from, sealed_to);
        }
    }
    return 1;
}

/* Returns whether the object at `path` now calls `function`, which it imports as `name`, without the GIL. */
static inline int call_without_gil(int index, const char *path, const char *name, long long function) {
    const Blocking detours[] = {detour_0, detour_1, detour_2};
    Redirection wanted = {path, name, detours[index], 0};
    originals[index] = (Blocking)function;
    dl_iterate_phdr(redirect_in, &wanted);
    return wanted.slots > 0;
}
