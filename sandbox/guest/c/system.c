/* All that libc would ask of an operating system is answered here, so the module imports nothing. */

#define WASI(name) __imported_wasi_snapshot_preview1_##name
#define WASI_BAD_DESCRIPTOR 8

/* Written by the host before each step, so that a run can be repeated. */
static double clock_ms;

int32_t WASI(clock_time_get)(int32_t clock, int64_t precision, int32_t nanoseconds)
{
    *(uint64_t *)nanoseconds = (uint64_t)(clock_ms * 1000) * 1000;
    return 0;
}

int32_t WASI(fd_write)(int32_t fd, int32_t vectors, int32_t count, int32_t written) { return WASI_BAD_DESCRIPTOR; }
int32_t WASI(fd_seek)(int32_t fd, int64_t offset, int32_t whence, int32_t position) { return WASI_BAD_DESCRIPTOR; }
int32_t WASI(fd_close)(int32_t fd) { return WASI_BAD_DESCRIPTOR; }
int32_t WASI(fd_fdstat_get)(int32_t fd, int32_t status) { return WASI_BAD_DESCRIPTOR; }
int close(int fd) { return -1; }
