"""The `archiver` command. It parses arguments and prints results."""


def main() -> None:
    from archiver.cli.commands import app

    app(prog_name="archiver")
