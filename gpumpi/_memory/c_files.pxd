# Neither old C libraries nor the Pythons that are built for them, as conda's are, have memfd_create.
cdef extern from *:
    """
    #include <fcntl.h>
    #include <sys/mman.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #define create_memory_file(name) syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */)
    #define punch_hole(file, offset, size) fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size)
    #define move_pages(from, to, size) (mremap((void *)(from), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)(to)) == MAP_FAILED)
    #define open_process(id) syscall(434 /* pidfd_open */, id, 0)
    #define copy_descriptor(process, theirs) syscall(438 /* pidfd_getfd */, process, theirs, 0)
    """
    int open_process(int id)
    int copy_descriptor(int process, int theirs)
    bint move_pages(long long source, long long to, long long size)
    int create_memory_file(const char *name)
    int punch_hole(int file, long long offset, long long size)
    int ftruncate(int file, long long size)
