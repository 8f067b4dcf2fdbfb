"""Runs the benchmarks, and prints their tables as Markdown."""

import click

from benchmarks import inference, linalg, lowering, workloads

SECTIONS = {"lowering": lowering.run, "inference": inference.run, "linalg": linalg.run}


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--model", "models", multiple=True, type=click.Choice(list(workloads.SIZES)), help="All by default.")
def main(sections, models):
    for section in sections or SECTIONS:
        SECTIONS[section](models or list(workloads.SIZES))


if __name__ == "__main__":
    main()
