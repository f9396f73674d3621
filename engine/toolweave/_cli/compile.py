"""`toolweave compile`."""

import sys

import click

from toolweave._cli.terminal import ExitCode, say, warn


@click.command()
@click.option("--check", is_flag=True, help="Compile nothing. Exit with 1 unless this user here would load the copy.")
def compile(check: bool) -> None:
    """Compile the sandbox's VM into the installed package, so that no start has to. Use it to build an image."""
    # Listing the commands imports this module, and should not load wasmtime.
    from toolweave_sandbox.process.module import GuestUnavailable, check_installed_guest, install_guest

    try:
        if not check:
            install_guest()
        say(f"The compiled VM is ready: {check_installed_guest()}")
        return
    except GuestUnavailable as error:
        warn(f"Error: Cannot use a compiled VM from the package: {error}")
    except OSError as error:
        warn(f"Error: Cannot write the compiled VM into the package: {error}")
    sys.exit(ExitCode.FAILED)
