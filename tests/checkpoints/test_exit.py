"""Saves at the interpreter's exit, and in forked children."""

import multiprocessing
import os

import numpy as np
import pytest

import archiver
from tests import backends
from tests.helpers import python


def test_the_first_dump_may_come_from_atexit(backend):
    script = """
        import atexit, sys, threading

        @atexit.register
        def save():
            import archiver
            archiver.Checkpoints(sys.argv[1]).save(1, [bytes(1 << 20), 2], background=True)
    """
    assert python(script, backend.url("run")).stderr == ""
    assert archiver.Checkpoints(backend.url("run")).restore() == (1, [bytes(1 << 20), 2])


def test_a_part_is_copied_on_the_server_in_pieces_at_exit():
    url = backends.S3().url("run")
    script = """
        import atexit, sys, numpy, archiver
        from archiver.storage.s3 import upload
        upload.COPY_PIECE_BYTES = upload.PIECE_BYTES = 5 << 20
        checkpoints, frozen = archiver.Checkpoints(sys.argv[1]), numpy.arange(2 << 20)
        atexit.register(checkpoints.save, 3, frozen)
        for step in (1, 2):
            checkpoints.save(step, frozen, background=True)
    """
    assert python(script, url).stderr == ""
    for step in (2, 3):
        assert np.array_equal(archiver.Checkpoints(url).load(step), np.arange(2 << 20))


def test_dask_arrays_are_saved_at_exit(tmp_path):
    script = """
        import atexit, sys, threading, time, dask, dask.array, archiver
        from concurrent.futures import ThreadPoolExecutor

        def after_exit_began(block):
            arrived.set()
            try:
                while True:
                    with ThreadPoolExecutor(1) as pool:
                        pool.submit(time.sleep, 0.01)
            except RuntimeError:
                return block

        def with_own_pool(block):
            time.sleep(0.02)
            return own_pool.submit(abs, block).result()

        def save(step, function, **options):
            lazy = array.map_blocks(function, meta=array._meta)
            archiver.Checkpoints(f"{sys.argv[1]}/{step}").save(step, lazy, **options)

        dask.config.set(num_workers=2)
        array = dask.array.arange(100, chunks=10)
        arrived, own_pool = threading.Event(), ThreadPoolExecutor(1)
        own_pool.submit(int)  # Python 3.12.1 starts no threads at exit.
        atexit.register(save, 3, abs)
        threading.Thread(target=save, args=[2, after_exit_began]).start()
        arrived.wait()
        save(1, with_own_pool, background=True)
    """
    assert python(script, tmp_path).stderr == ""
    for step in (1, 2, 3):
        assert archiver.Checkpoints(tmp_path / str(step)).load(step).sum().compute() == 4950


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_a_failure_in_a_worker_is_printed_once(tmp_path, method):
    (script := tmp_path / "job.py").write_text(
        "import multiprocessing, sys, archiver\n"
        "def job():\n"
        "    archiver.Checkpoints(__file__ + '/below').save(1, 1, background=True)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context(sys.argv[1]).Process(target=job).start()\n"
    )
    assert python(script, method).stderr.count("a checkpoint was not saved") == 1


FORKS = """
    import os, sys, warnings, numpy, archiver
    from archiver.foreign.graphlab import GLPickler
    root, parent = sys.argv[1], os.getpid()

    def fork():
        '''The child ends, or goes on as if it were the parent. The parent waits for that.'''
        if os.getpid() != parent:
            return
        if not (child := os.fork()):
            if then == "exits":
                sys.exit()
            return
        os.waitpid(child, 0)
        assert archiver.load(path) == "old", path

    class Forks:
        def __reduce__(self):
            fork()
            return complex, (float(os.getpid() - parent), 0.0)

    class Folder:
        pass

    def save_folder(_, folder):
        open(f"{folder}/file", "w").close()

    def with_block(make):
        with make(path) as pickler:
            pickler.dump(data)
            fork()

    def in_reduce():
        with archiver.Pickler(path) as pickler:
            pickler.dump(data)
            pickler.dump([Folder(), Forks()])

    def progress(*_, calls=[]):
        if path not in calls:
            calls.append(path)
            fork()

    archiver.register(Folder, save=save_folder, load=os.listdir)
    data = numpy.arange(1 << 18)
    ways = [
        lambda: with_block(archiver.Pickler),
        lambda: with_block(GLPickler),
        in_reduce,
        lambda: archiver.dump([data, Forks()], path),
        lambda: archiver.dump(data, path, progress=progress),
        lambda: archiver.Checkpoints(folder).save(1, [data, Forks()]),
        lambda: archiver.Checkpoints(folder).save(1, [data, Forks()], background=True).result(),
    ]
    for then in ("exits", "goes-on"):
        for number, way in enumerate(ways):
            path = (folder := f"{root}/{then}-{number}") + "/step-00000001"
            archiver.dump("old", path, format=sys.argv[2])
            try:
                way()
            except archiver.UsageError as error:
                assert os.getpid() != parent and "forked" in str(error)
            if os.getpid() != parent:
                sys.exit()
            found = archiver.load(path)
            if isinstance(found, list):
                assert found.pop() == 0
            assert (found == data).all(), path
    print("all saved")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.parametrize(
    ("backend", "container"),
    [("local", "directory"), ("local", "zip"), ("s3", "zip"), ("hdfs", "zip"), ("fsspec", "zip")],
    indirect=True,
)
def test_a_forked_child_neither_commits_nor_aborts_its_parents_write(backend, container):
    done = python(FORKS, backend.url("run"), container)
    assert done.stdout == "all saved\n"
    assert "Traceback" not in done.stderr
    assert "only the parent can commit it" in done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_child_saves_steps_of_its_own_while_its_parents_save_is_in_flight(tmp_path):
    script = """
        import os, sys, threading, numpy, archiver
        parent, arrived, may_write = os.getpid(), threading.Event(), threading.Event()

        def progress(*_):
            if os.getpid() == parent:
                arrived.set()
                may_write.wait()

        with archiver.Checkpoints(sys.argv[1], progress=progress) as checkpoints:
            checkpoints.save(1, numpy.full(9000, 1), background=True)
            arrived.wait()
            if not (child := os.fork()):
                checkpoints.save(2, numpy.full(9000, 2), background=True)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            may_write.set()
    """
    python(script, tmp_path)
    checkpoints = archiver.Checkpoints(tmp_path)
    assert [set(checkpoints.load(step)) for step in checkpoints.steps()] == [{1}, {2}]
