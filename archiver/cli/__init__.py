"""The `archiver` command. It prints, and decides nothing."""


def main() -> None:
    from archiver.cli.commands import app

    app(prog_name="archiver")
