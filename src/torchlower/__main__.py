"""`python -m torchlower`."""

from torchlower.cli.main import main

main(prog_name="torchlower")
