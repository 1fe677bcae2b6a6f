"""How long a command takes to answer Ctrl-C, at evenly spaced moments of its run.

python -m tests.faults.latency --until 20 -- run smol.gguf -f long.txt
"""

import argparse
import signal
import subprocess
import time

from tests.faults.processes import Process


def answer(command, delay):
    """The seconds from the signal to the end, or None if the command had ended before."""
    with Process(*command, stdout=subprocess.DEVNULL) as process:
        time.sleep(delay)
        if process.popen.poll() is not None:
            return None
        sent = time.perf_counter()
        status, _, err = process.end_with(signal.SIGINT)
        if status not in (0, 130) or "Traceback" in err:
            raise SystemExit(f"after {delay:.2f} s: status {status}\n{err}")
        return time.perf_counter() - sent


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--until", type=float, default=5, help="the last moment, in seconds")
    parser.add_argument("--times", type=int, default=8, help="how many moments")
    parser.add_argument("command", nargs="+", help="the arguments of mxtile")
    options = parser.parse_args()
    delays = [options.until * (index + 1) / options.times for index in range(options.times)]
    answers = {delay: seconds for delay in delays if (seconds := answer(options.command, delay)) is not None}
    print(", ".join(f"{seconds:.2f} s at {delay:.1f}" for delay, seconds in answers.items()))
    print(f"slowest of {len(answers)}: {max(answers.values()):.2f} s")


if __name__ == "__main__":
    main()
