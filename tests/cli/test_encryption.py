"""`share`, `--encrypt-to` and `--decrypt-with`."""

import pytest

from tests.encryption.planted import BULK, WORD, assert_hidden, files_below

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", ["out/a", "out/a.zip"])
def test_an_archive_is_checked_without_a_key_and_shared_with_one(cli, tmp_path, name):
    alice, bob, eve = (cli("keygen", who).stdout.split()[-1] for who in ("alice", "bob", "eve"))
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / WORD).write_bytes(BULK)
    keys = "--encrypt-to", "bob.pub", "--sign-with", "alice.key"
    cli("pack", "files", name, *keys, "--metadata", f"a={WORD}")
    assert_hidden(files_below(tmp_path / "out"))

    assert cli.json("verify", name, "--signed-by", "alice.pub")["signer"] == alice
    cli("gc", name, "--older-than", "0")
    info = cli.json("info", name)
    assert (info["recipients"], info["locked"]) == ([bob], True)
    assert f"to {bob}" in cli("info", name).stdout
    for command in (["ls"], ["show"], ["extract", "-o", "x"], ["diff", name]):
        assert f"encrypted to {bob}. Pass the private key" in cli.error(*command, name)

    as_eve = "--decrypt-with", "eve.key", "--signed-by", "alice.pub"
    assert f"not encrypted to {eve}" in cli.error("share", name, *as_eve, "--encrypt-to", "eve.pub")
    for done in ("shared", "already shared"):
        shared = cli("share", name, "--decrypt-with", "bob.key", "--encrypt-to", "eve.pub")
        assert shared.stdout.startswith(done)
    info = cli.json("info", name, *as_eve)
    assert (info["recipients"], info["metadata"]) == ([bob, eve], {"a": WORD})
    assert WORD in cli("ls", name, *as_eve).stdout
    cli("extract", name, "-o", "x", *as_eve)
    assert (tmp_path / "x" / WORD).read_bytes() == BULK

    cli("cp", name, "plain", *as_eve)
    assert cli("diff", name, "plain", "--decrypt-with", "bob.key").stdout == "no differences\n"
    assert "not encrypted" in cli.error("share", "plain", *as_eve[:2], "--encrypt-to", "eve.pub")

    file = max(
        (f for f in (tmp_path / "out").rglob("*") if f.is_file()), key=lambda f: f.stat().st_size
    )
    with file.open("r+b") as stream:
        stream.seek(len(BULK) // 2)
        stream.write(b"damage")
    assert "pass --decrypt-with" in cli("verify", name, status=1).stdout
    assert WORD in cli("verify", name, "--decrypt-with", "eve.key", status=1).stdout
