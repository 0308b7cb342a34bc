"""The `runtrace` command. Each subcommand imports its own needs, so that all start quickly."""

import sys


def main() -> None:
    from typer import TyperException

    from runtrace_sidecar.cli.commands import app
    from runtrace_sidecar.cli.terminal import plain
    from runtrace_sidecar.errors import UserError

    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="runtrace", standalone_mode=False))
    except TyperException as error:
        print(f"runtrace: {plain(error.format_message())}", file=sys.stderr)
        sys.exit(error.exit_code)
    except UserError as error:
        sys.exit(f"runtrace: {plain(str(error))}")
