"""The real program, which waits for the test after its first call of one function.

Arguments: MODULE:FUNCTION, the descriptor of a socket to the test, and the command line. With `!` after the function,
it waits in native code, where Python hears no signal.
"""

import ctypes
import importlib
import itertools
import os
import signal
import sys

from mxtile.cli.main import main

place, channel = sys.argv.pop(1), int(sys.argv.pop(1))
module, name = place.removesuffix("!").split(":")
owner = importlib.import_module(module)
original, calls = getattr(owner, name), itertools.count()


def pausing(*arguments, **options):
    result = original(*arguments, **options)
    if next(calls):
        return result
    if place.endswith("!"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    os.write(channel, b".")
    if place.endswith("!"):
        ctypes.CDLL(None).read(channel, ctypes.create_string_buffer(1), 1)
    else:
        os.read(channel, 1)
    return result


setattr(owner, name, pausing)
main()
