"""The limit on a process's file descriptors, of which every connection takes one or more."""

import resource

_MOST = 2**20  # Linux's default for fs.nr_open.
_MOST_ON_MACOS = 10240  # It reports no hard limit, and refuses a soft one above this.


def raise_open_file_limit() -> int:
    """Lifts the soft limit, often 1,024, to the hard one. Returns the limit that now holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MOST
    wanted = max(soft, _MOST_ON_MACOS if hard == resource.RLIM_INFINITY else min(hard, _MOST))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
