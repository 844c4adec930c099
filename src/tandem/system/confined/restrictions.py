"""Confines this process for good, with Landlock for files, seccomp for system calls, and resource limits.

Unlike namespaces, these need no privilege, and the default profiles of container runtimes allow them.
"""

# ruff: noqa: PTH110, PTH112  (pathlib is slow to import)
import ctypes
import errno
import os
import resource
import struct

LARGEST_FILE = 8 * 2**20  # also of the standard output and the standard error
MOST_OPEN_FILES = 32
SYSTEM_FILES = (
    "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache",
    "/dev/urandom", "/dev/zero",
)  # fmt: skip

# Any other call fails. So there are no sockets, no new processes, and no changes to a file's mode, owner or times,
# which Landlock does not cover.
SYSTEM_CALLS = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 pipe pipe2 sendto recvfrom getsockname fsync
    fdatasync ftruncate stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 umask
    brk mmap mremap munmap mprotect madvise futex set_robust_list rseq sched_yield sched_getaffinity exit exit_group
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer getitimer pause
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait nanosleep clock_nanosleep
    clock_gettime clock_getres gettimeofday time times getrusage getrandom uname
    getpid getppid gettid getuid geteuid getgid getegid
"""
CLONE_THREAD = 0x10000
FIONBIO = 0x5421
FIOCLEX = 0x5451
F_DUPFD_CLOEXEC = 1030
ALL_BITS = 2**64 - 1

# From the kernel's and libseccomp's headers
PR_SET_PDEATHSIG = 1
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446
WRITE_FILE, READ_FILE, READ_DIR = 2, 4, 8
RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # how many Landlock knows; later versions have 16 that matter here
SECCOMP_ALLOW = 0x7FFF0000
SECCOMP_ERRNO = 0x00050000
SECCOMP_MASKED_EQUAL = 7

Condition = tuple[int, int, int]  # an argument's position, a mask, and the value that it must have under the mask
_libc = ctypes.CDLL(None, use_errno=True)


def confine(parent: int, packages: list[str], cpu_seconds: int, memory_mb: int) -> None:
    """Leave this process its working directory, and `packages` to read. It dies with the thread that started it."""
    _checked("prctl", _libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(9)))
    if os.getppid() != parent:
        os._exit(1)
    _checked("prctl", _libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    seccomp = ctypes.CDLL("libseccomp.so.2")
    _restrict_files([*packages, *SYSTEM_FILES])
    _checked("capset", _libc.capset(struct.pack("Ii", CAPABILITY_VERSION_3, 0), bytes(24)))  # root's go too
    _restrict_system_calls(seccomp)
    limits = {
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_AS: memory_mb * 2**20,
        resource.RLIMIT_FSIZE: LARGEST_FILE,
        resource.RLIMIT_NOFILE: MOST_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        _, ceiling = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling),) * 2)


def _restrict_files(readable: list[str]) -> None:
    version = _landlock(LANDLOCK_CREATE_RULESET, 0, 0, 1)
    everything = 2 ** RIGHTS_BY_VERSION.get(version, 16) - 1
    ruleset = _landlock(LANDLOCK_CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    rights = {path: READ_FILE | READ_DIR if os.path.isdir(path) else READ_FILE for path in readable}
    for path, allowed in (rights | {os.devnull: READ_FILE | WRITE_FILE, ".": everything}).items():
        if os.path.exists(path):
            opened = os.open(path, os.O_PATH)
            _landlock(LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, opened), 0)
            os.close(opened)
    _landlock(LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allowed_calls() -> list[tuple[str, list[Condition]]]:
    calls: list[tuple[str, list[Condition]]] = [(name, []) for name in SYSTEM_CALLS.split()]
    calls += [(name, [(0, ALL_BITS, os.getpid())]) for name in ("kill", "tgkill")]
    calls += [("prlimit64", [(0, ALL_BITS, 0)]), ("clone", [(0, CLONE_THREAD, CLONE_THREAD)])]
    calls += [("ioctl", [(1, ALL_BITS, request)]) for request in (FIONBIO, FIOCLEX)]
    # Only the commands for a descriptor's flags. Others would send signals, or lock the packages' files.
    calls += [("fcntl", [(1, ALL_BITS, command)]) for command in (0, 1, 2, 3, 4, F_DUPFD_CLOEXEC)]
    calls += [("socketpair", [(0, ALL_BITS, 1), (1, 0xF, 1)])]  # a local stream, which asyncio needs
    # Landlock before Linux 6.2 lets a file be emptied by opening it for reading with O_TRUNC.
    for mask, value in ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)):
        calls += [("open", [(1, mask, value)]), ("openat", [(2, mask, value)])]
    return calls


def _restrict_system_calls(seccomp: ctypes.CDLL) -> None:
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(SECCOMP_ERRNO | errno.EPERM))

    def add(action: int, name: str, conditions: list[Condition]) -> None:
        number = seccomp.seccomp_syscall_resolve_name(name.encode())
        packed = b"".join(struct.pack("IIQQ", at, SECCOMP_MASKED_EQUAL, mask, value) for at, mask, value in conditions)
        if number >= 0 and seccomp.seccomp_rule_add_array(rules, action, number, len(conditions), packed):
            raise OSError(f"seccomp refuses the rule for {name}")

    for name, conditions in _allowed_calls():
        add(SECCOMP_ALLOW, name, conditions)
    add(SECCOMP_ERRNO | errno.ENOSYS, "clone3", [])  # its flags cannot be checked; the C library then uses clone
    if code := seccomp.seccomp_load(rules):
        raise OSError(f"seccomp: {os.strerror(-code)}")


def _landlock(number: int, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in (number, *arguments)]
    return _checked("Landlock", _libc.syscall(*words))


def _checked(what: str, result: int) -> int:
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result
