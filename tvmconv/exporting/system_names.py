"""The identifiers, headers and libraries that the C and C++ implementations of a target already use."""

import ctypes
import re
from dataclasses import dataclass

from tvmconv.toolchain.c_compiler import Toolchain, ToolchainError

# The headers of C23 and POSIX.1-2024, then the glibc extensions that declare further file-scope names.
_HEADERS = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg stdatomic
    stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string tgmath threads time uchar wchar wctype
    aio arpa/inet cpio devctl dirent dlfcn endian fcntl fmtmsg fnmatch ftw glob grp iconv langinfo libgen libintl
    monetary mqueue ndbm net/if netdb netinet/in netinet/tcp nl_types poll pthread pwd regex sched search semaphore
    spawn strings sys/ipc sys/mman sys/msg sys/resource sys/select sys/sem sys/shm sys/socket sys/stat sys/statvfs
    sys/time sys/times sys/types sys/uio sys/un sys/utsname sys/wait syslog tar termios unistd utmpx wordexp
    alloca byteswap elf err error execinfo features getopt ifaddrs link malloc memory sys/epoll sys/eventfd sys/file
    sys/inotify sys/ioctl sys/param sys/prctl sys/syscall sys/sysinfo sys/sysmacros sysexits ucontext utime
""".split()  # noqa: SIM905
# The libraries of glibc, GCC and LLVM. Compiler drivers link many of them implicitly, searching -L directories first.
_LIBRARIES = re.compile(
    r"""c|m|g|dl|rt|pthread|util|resolv|anl|nsl|crypt|mvec|mcheck|thread_db|BrokenLocale|c_nonshared|c_malloc_debug
    |nss_\w+|gcc|gcc_s|gcc_eh|gcov|atomic|gomp|omp|itm|quadmath|ssp|ssp_nonshared|unwind|(a|hwa|l|t|ub)san""",
    re.VERBOSE,
)
# What no C header declares: the keywords and global namespaces of C and C++, and the prefixes of POSIX, OpenMP and us.
_RESERVED = re.compile(
    r"""alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|compl|concept|const
    |consteval|constexpr|constinit|const_cast|continue|contract_assert|co_await|co_return|co_yield|decltype|default
    |delete|do|double|dynamic_cast|else|enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long
    |mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|protected|public|register
    |reinterpret_cast|requires|restrict|return|short|signed|sizeof|static|static_assert|static_cast|struct|switch
    |template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof|typeof_unqual|union|unsigned|using
    |virtual|void|volatile|while|xor|xor_eq|main|std|abi|\w+_t|(pthread|omp|GOMP|tvmconv|TVMCONV)_\w+""",
    re.VERBOSE,
)
# Zig's headers hide what is newer than the glibc version that it links against, but a client may use any version.
_FEATURE_MACROS = "#undef _GNU_SOURCE\n#define _GNU_SOURCE\n#undef __GLIBC_MINOR__\n#define __GLIBC_MINOR__ 99\n"
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\w+|\S')


@dataclass(frozen=True)
class SystemNames:
    """The file-scope identifiers and macros of a toolchain's standard headers."""

    identifiers: frozenset[str]

    @staticmethod
    def read(toolchain: Toolchain) -> SystemNames:
        includes = (f"#if __has_include(<{header}.h>)\n#include <{header}.h>\n#endif\n" for header in _HEADERS)
        text = toolchain.preprocess(_FEATURE_MACROS + "".join(includes))
        macros = re.findall(r"^#define (\w+)", text, re.MULTILINE)
        return SystemNames(frozenset(macros) | _find_file_scope_names(re.sub(r"(?m)^\s*#.*", "", text)))

    def __contains__(self, identifier: object) -> bool:
        if not isinstance(identifier, str):
            return False
        # A function named after an undeclared libc symbol would still interpose it. dlsym on libm searches libc too.
        is_libc_symbol = hasattr(ctypes.CDLL("libm.so.6"), identifier)
        return is_libc_symbol or identifier in self.identifiers or is_reserved(identifier)


def is_reserved(identifier: str) -> bool:
    """Return whether `identifier` is reserved in every toolchain."""
    return bool(_RESERVED.fullmatch(identifier))


def is_system_library(name: str) -> bool:
    return bool(_LIBRARIES.fullmatch(name))


def is_system_header(name: str, toolchain: Toolchain) -> bool:
    """Return whether `<name>.h` is a standard header, or is on the toolchain's include path and is not an export's."""
    if name in _HEADERS:
        return True
    try:
        text = toolchain.preprocess(f"#if __has_include(<{name}.h>)\ntvmconv_exists\n#include <{name}.h>\n#endif\n")
    except ToolchainError:  # The header exists, but cannot be included on its own.
        return True
    return "tvmconv_exists" in text and f"#define TVMCONV_{name}_H" not in text


def _find_file_scope_names(source: str) -> set[str]:
    """Return the identifiers of preprocessed C `source`, except parameters, members and local variables."""
    tokens = ["", "", *_TOKEN.findall(source)]
    names = set()
    # For each open bracket, whether the names directly inside it have file scope.
    scopes = [True]
    for index, token in enumerate(tokens[2:-1], 2):
        if token == "{":
            scopes.append("enum" in tokens[index - 2 : index])
        elif token == "(":  # A declarator such as `void (*handler)(int)`.
            scopes.append(scopes[-1] and tokens[index + 1] == "*")
        elif token in ("}", ")"):
            scopes.pop()
        elif token.isidentifier() and (scopes[-1] or tokens[index - 1] in ("struct", "union", "enum")):
            names.add(token)
    return names
