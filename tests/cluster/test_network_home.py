import errno
import fcntl
import os
import subprocess
import sys

from quintain.cluster.daemon import Daemon


def test_the_daemons_locks_keep_the_rules_of_nfs(tmp_path, monkeypatch):
    """NFSv4 turns `flock` into a lock on bytes: a shared one needs a reader, and an exclusive one a writer."""
    flock = fcntl.flock

    def as_on_nfs(file, operation):
        access = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if access == (os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    daemon = Daemon(tmp_path)
    assert not daemon.alive() and not daemon.has_clients()
    with daemon.client_lock():
        assert daemon.has_clients()
    child = daemon.launch([sys.executable, "-c", "import time; time.sleep(60)"], dict(os.environ))
    try:
        assert isinstance(child, subprocess.Popen) and daemon.alive()
    finally:
        child.kill()
        child.wait()
    assert not daemon.alive()
