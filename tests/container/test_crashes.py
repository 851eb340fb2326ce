"""Whatever fails, and whenever, the path holds the whole old archive or the whole new one."""

import errno
import itertools
import pickle
import random
import time
from contextlib import contextmanager, suppress

import pytest

import archiver
from archiver.storage import locate
from archiver.storage.base import Sink, Storage
from tests.backends import Local, Place, on_azure_too
from tests.container.generations import generation, number_of
from tests.helpers import python

pytestmark = pytest.mark.filterwarnings("ignore:.*was saved, but", "ignore:.*fork")


def public_methods(contract):
    return [name for name, value in vars(contract).items() if callable(value) and name[0] != "_"]


@contextmanager
def failing_call(place, number, error, after):
    """Fail the `number`th call to the back end, before or after it takes effect."""
    counter, failed = itertools.count(1), []

    def guard(function):
        def call(*args, **kwargs):
            due = next(counter) == number
            if due and not after:
                failed.append(function.__name__)
                raise error
            result = function(*args, **kwargs)
            if due:
                failed.append(function.__name__)
                if isinstance(result, Sink):  # No caller ever sees these, so end them here.
                    result.abort()
                elif callable(result):
                    result()
                raise error
            if isinstance(result, Sink):
                for name in ("append", "patch", "finish"):
                    setattr(result, name, guard(getattr(result, name)))
            return result

        return call

    cls = type(locate(place.url, place.options).storage)
    # `create` is reached only through `create_with`. The other two do nothing without owners.
    left_out = {"url", "create"}
    if not getattr(cls, "has_owners", cls.access is not Storage.access):
        left_out |= {"access", "set_access"}
    with pytest.MonkeyPatch.context() as patch:
        for name in set(public_methods(Storage)) - left_out:
            patch.setattr(cls, name, guard(getattr(cls, name)))
        yield failed


def loaded_number(place):
    with suppress(archiver.ArchiveNotFoundError):
        return number_of(place.load())


@pytest.mark.parametrize("first", [False, True], ids=["overwrite", "first"])
@on_azure_too
def test_a_lost_reply_to_any_storage_call_leaves_old_or_new(place, first):
    fail_each_call(place, "lost-reply", first)


@pytest.mark.parametrize("first", [False, True], ids=["overwrite", "first"])
@pytest.mark.parametrize("fault", ["disk-full", "ctrl-c"])
def test_a_full_disk_or_ctrl_c_at_any_storage_call(tmp_path, container, fault, first):
    fail_each_call(Place(Local(tmp_path), container), fault, first)


def fail_each_call(place, fault, first):
    outcomes, found = set(), None
    for number in itertools.count(1, place.backend.stride):
        place.url = place.backend.url(f"{number}-{place.name}" if first else place.name)
        if not first and found != 0:
            place.dump(generation(0))
        before = place.backend.files()
        error = KeyboardInterrupt() if fault == "ctrl-c" else OSError(errno.ENOSPC, "No space")
        raised = False
        with failing_call(place, number, error, after=fault != "disk-full") as failed:
            try:
                place.dump(generation(1))
            except (archiver.ArchiveError, KeyboardInterrupt):
                raised = True

        found = loaded_number(place)
        assert found in ((None if first else 0, 1) if raised else (1,)), failed
        if found != 1:
            assert place.backend.files() == before, f"litter after a failed {failed}"
        outcomes.add(found)
        if not failed:
            break
    assert len(outcomes) == 2


def write_for_ever(place, start, committed):
    committed.value = start - 1
    for number in itertools.count(start):
        place.dump(generation(number), durable=number % 2 == 0)
        committed.value = number


def kill_a_writer(place, start, delay):
    """Return the last generation that the writer knew to be committed."""
    committed = place.backend.processes.RawValue("q", -1)
    writer = place.backend.processes.Process(target=write_for_ever, args=(place, start, committed))
    writer.start()
    while committed.value < 0 and writer.is_alive():
        time.sleep(0.0005)
    time.sleep(delay)
    writer.kill()
    writer.join()
    assert writer.exitcode == -9
    return committed.value


def seconds_per_dump(place):
    place.dump(generation(0))
    start = time.perf_counter()
    place.dump(generation(0))
    return time.perf_counter() - start


def test_a_killed_writer_leaves_old_or_new_and_does_not_block_the_next(place):
    if "://" in place.url:
        kill_writers(place)
    else:  # Many forks are much quicker from a process that has imported little.
        script = (
            f"import pickle, {__name__} as t; t.kill_writers(pickle.loads({pickle.dumps(place)}))"
        )
        python(script)


def kill_writers(place):
    kill_overwrites(place)
    kill_first_dumps(place)


def kill_overwrites(place):
    is_local = "://" not in place.url
    moments, span, found = random.Random(0), 4 * seconds_per_dump(place), 0
    for _ in range(80 if is_local else 8 // place.backend.stride):
        committed = kill_a_writer(place, found + 1, moments.uniform(0, span))
        found = number_of(place.load())
        assert found in (committed, committed + 1)

    place.dump(generation(0))
    assert number_of(place.load()) == 0
    if is_local:  # There the dead writers' locks prove that their parts can go.
        assert len(place.backend.files()) == (6 if place.container == "directory" else 1)


def kill_first_dumps(place):
    moments, span = random.Random(1), 2 * seconds_per_dump(place)
    for attempt in range(2 if "://" in place.url else 20):
        place.url = place.backend.url(f"{attempt}-{place.name}")
        committed = kill_a_writer(place, 1, moments.uniform(0, span))
        assert (loaded_number(place) or 0) in (committed, committed + 1)

        place.dump(generation(0))
        assert number_of(place.load()) == 0
