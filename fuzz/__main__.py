"""Run one target under atheris. A finding is saved, and the run goes on.

The folder keeps `seeds/` and `corpus/`, from which the next run starts, `findings/`, and `runs`:
the seconds, executions and CPU seconds of each. `--replay` runs the findings again, and drops those
that pass. The exit status is 1 if there are findings.

The work is done in a child process. If that dies, its input is a finding, and another begins.
"""

import argparse
import os
import resource
import signal
import subprocess
import sys
import time
import traceback
import warnings
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import atheris

_SPARE_MEMORY_BYTES = 2 << 30
_CPU_SECONDS_AN_INPUT = 10
_MOST_DEATHS = 10


class TooSlow(BaseException):
    """By CPU time, since libFuzzer's own clock would blame an input for a busy machine."""


def _too_slow(*_):
    raise TooSlow


@contextmanager
def _time_limit():
    """Python code gets `TooSlow`. C code does not see that, and is killed a little later."""
    signal.signal(signal.SIGPROF, _too_slow)
    seconds = int(time.process_time()) + 2 * _CPU_SECONDS_AN_INPUT
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_AN_INPUT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _name(error):
    """Name a finding by the error and the last of our functions that it passed."""
    ours = [f for f in traceback.extract_tb(error.__traceback__) if "/archiver/" in f.filename]
    place = f"{Path(ours[-1].filename).stem}-{ours[-1].name}" if ours else "outside"
    return f"{type(error).__name__}-{place}".replace("<", "").replace(">", "")


def replay(target, findings):
    from fuzz import memory

    memory.cap(2 * _SPARE_MEMORY_BYTES)  # The libraries are still to be imported.
    for file in sorted(findings.iterdir()):
        print(file.name, flush=True)
        try:
            with _time_limit():
                target.run(file.read_bytes())
        except BaseException:
            traceback.print_exc(-4, chain=False)
        else:
            file.unlink()


def fuzz(target, folder, seconds):
    from fuzz import memory
    from fuzz.mutations import Mutator

    made = target.seeds()  # This also imports the libraries, which need more than the cap allows.
    if not any((folder / "seeds").iterdir()):
        for number, files in enumerate(made):
            (folder / "seeds" / str(number)).write_bytes(memory.pack(files))
    seeds = [file.read_bytes() for file in sorted((folder / "seeds").iterdir())]
    for seed in seeds:  # Codecs are imported, and so instrumented, on first use.
        with suppress(Exception):  # It is a finding when libFuzzer runs the seeds.
            target.run(seed)
    memory.cap(_SPARE_MEMORY_BYTES)
    runs = os.open(folder / "runs", os.O_WRONLY | os.O_CREAT)
    current = os.open(folder / "current", os.O_WRONLY | os.O_CREAT)
    count, end = 0, os.lseek(runs, 0, os.SEEK_END)
    start, cpu_start = time.monotonic(), time.process_time()

    def run(data):
        nonlocal count
        count += 1  # Written each time, since libFuzzer ends the process without a word.
        figures = time.monotonic() - start, count, time.process_time() - cpu_start
        os.pwrite(runs, b"%8.1f %10d %8.1f\n" % figures, end)
        os.ftruncate(current, os.pwrite(current, data, 0))
        try:
            with _time_limit():
                target.run(data)
        except BaseException as error:
            if not (file := folder / "findings" / _name(error)).exists():
                file.write_bytes(data)
        os.ftruncate(current, 0)

    def mutate(data, most_bytes, number):
        changed = target.mutate(data, Mutator(number, atheris.Mutate), seeds)
        return changed if len(changed) <= most_bytes else data

    flags = {
        "max_total_time": seconds,
        "timeout": 60 * _CPU_SECONDS_AN_INPUT,  # For a wait that takes no CPU time.
        "report_slow_units": seconds,
        "max_len": 2 * max(map(len, seeds)),
        "rss_limit_mb": 4096,
        "exact_artifact_path": os.devnull,
    }
    arguments = [sys.argv[0], str(folder / "corpus"), str(folder / "seeds")]
    arguments += [f"-{name}={value}" for name, value in flags.items()]
    atheris.Setup(arguments, run, custom_mutator=mutate)
    atheris.Fuzz()


def _seconds_run(folder):
    lines = (folder / "runs").read_text().splitlines() if (folder / "runs").exists() else []
    return sum(float(line.split()[0]) for line in lines)


def supervise(folder, seconds):
    end, current = _seconds_run(folder) + seconds, folder / "current"
    for _ in range(_MOST_DEATHS):
        if (left := round(end - _seconds_run(folder))) < 1:
            break
        current.write_bytes(b"")
        command = [sys.executable, "-m", "fuzz", *sys.argv[1:], "--child", f"--seconds={left}"]
        if not (status := subprocess.run(command).returncode):
            break
        if not (data := current.read_bytes()):
            sys.exit(f"The fuzzer ended with status {status}, and not on an input.")
        cause = signal.Signals(-status).name if status < 0 else f"died-{status}"
        (folder / "findings" / f"{cause}-{zlib.crc32(data):08x}").write_bytes(data)


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("target", help="a name in fuzz/targets.py")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"))
    parser.add_argument("--replay", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder / options.target
    for name in ("seeds", "corpus", "findings"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
    if options.child or options.replay:
        with atheris.instrument_imports(include=["archiver"] if options.child else ["nothing"]):
            from fuzz.targets import TARGETS

            if (target := TARGETS.get(options.target)) is None:
                parser.error(f"the targets are {', '.join(TARGETS)}")
            if options.replay:
                replay(target, folder / "findings")
            else:
                fuzz(target, folder, options.seconds)
    else:
        supervise(folder, options.seconds)
    found = sorted(file.name for file in (folder / "findings").iterdir())
    print(f"{options.target}: {len(found)} findings", *found)
    sys.exit(bool(found))


main()
