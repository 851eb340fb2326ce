from hypothesis import given
from hypothesis import strategies as st

from archiver.storage.buffers import Backlog, BuffersFile


@given(st.lists(st.binary(max_size=20)), st.integers(1, 30), st.integers(1, 30))
def test_any_buffers_in_any_pieces_and_reads_give_the_same_bytes(buffers, piece, read):
    backlog, sent = Backlog(), b""
    backlog.add(buffers)
    while backlog.size:
        file = BuffersFile(backlog.take(min(piece, backlog.size)))
        file.read(read)
        file.seek(0)  # As a client does before it tries again.
        while data := file.read(read):
            assert len(data) <= read
            sent += data
    assert sent == b"".join(buffers)
