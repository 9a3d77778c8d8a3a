"""The lock around compiling, loading and changing the launcher."""

import os
import threading

LOCK = threading.RLock()

# A fork waits for it. Otherwise the child could inherit LLVM's or TVM's own locks, held by a thread it does not have.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
