from tests.helpers import MIB, ROOT, python


def test_checkpoint_to_s3(s3, proxy):
    example = ROOT / "examples/checkpoint_to_s3.py"
    output = python(example, s3.url("gpt2"), env={"AWS_ENDPOINT_URL": proxy.url}).stdout

    assert "(768, 768), 2.25 MiB fetched" in output and "It equals" in output
    assert sum(request.size for request in proxy.requests) > 300 * MIB
    assert sum(request.reply_size for request in proxy.requests) < 3 * MIB


def test_fill_from_s3(s3):
    output = python(ROOT / "examples/fill_from_s3.py", s3.url("gpt2")).stdout

    assert "filled 312 MiB" in output and "are still tied" in output and "(10, 768)" in output
