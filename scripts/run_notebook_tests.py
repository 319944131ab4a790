"""Run `nbdev-test`, with the same arguments, without its slow shutdown.

A worker process creates one IPython shell per notebook, and at exit each shell runs a full garbage
collection of the worker's heap. That takes minutes for all notebooks. `gc.freeze` excludes the
existing objects from those collections.
"""

import gc

from execnb.shell import CaptureShell
from IPython import InteractiveShell
from nbdev.test import nbdev_test


def shut_down_shell(shell: CaptureShell) -> None:
    gc.freeze()
    InteractiveShell.atexit_operations(shell)


# At module level, so that workers get the override with every multiprocessing start method.
CaptureShell.atexit_operations = shut_down_shell

if __name__ == "__main__":
    nbdev_test()
