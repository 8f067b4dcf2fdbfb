"""What a run of the suite found, for people and for CI."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from torchlower.diagnostics.conformance.results import CRASH, PASS, REFUSED, SKIPPED, UNSUPPORTED, WRONG, Column, Result

_JUNIT_TAGS = {WRONG: "failure", CRASH: "error", REFUSED: "skipped", SKIPPED: "skipped", UNSUPPORTED: "skipped"}
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


def _by_column(results: Sequence[Result]) -> dict[Column, list[Result]]:
    columns = defaultdict(list)
    for result in results:
        columns[result.column].append(result)
    return columns


def by_operator(results: Sequence[Result], everything: bool) -> Iterator[str]:
    """A line for each entry, and one more for each way in which it fails. Entries that nothing ran are left out."""
    entries = defaultdict(list)
    for result in results:
        if result.status not in (SKIPPED, UNSUPPORTED):
            entries[result.entry].append(result)
    width = max(map(len, entries), default=0)
    for entry, found in sorted(entries.items()):
        if everything or any(result.failed for result in found):
            counts = Counter(result.status for result in found)
            yield f"{entry:{width}}  {', '.join(f'{count} {status}' for status, count in counts.items())}"
            yield from (f"    {r.status} [{r.column}] {r.reason}" for r in found if r.failed)


def totals(results: Sequence[Result]) -> Iterator[str]:
    for column, found in _by_column(results).items():
        counts = Counter(result.status for result in found if result.counts)
        failures = ", ".join(f"{counts[status]} {status}" for status in (REFUSED, WRONG, CRASH))
        unsupported = sum(result.status == UNSUPPORTED for result in found)
        others = f"; {unsupported} more need operators that it does not support" if unsupported else ""
        share = counts[PASS] / max(counts.total(), 1)
        yield f"{column}: {counts[PASS]} of {counts.total()} pass ({share:.1%}), {failures}{others}"


def write_junit(results: Sequence[Result], path: Path) -> None:
    """A wrong result is a failure, and a crash is an error. A refusal is a skip, with its reason."""
    suites = ElementTree.Element("testsuites", name="torchlower conform")
    for column, found in _by_column(results).items():
        tags = Counter(_JUNIT_TAGS.get(result.status) for result in found)
        counts = {"tests": len(found), "failures": tags["failure"], "errors": tags["error"], "skipped": tags["skipped"]}
        suite = ElementTree.SubElement(
            suites, "testsuite", {key: str(n) for key, n in counts.items()}, name=str(column)
        )
        for result in found:
            case = ElementTree.SubElement(
                suite, "testcase", classname=str(column), name=result.entry, time=str(result.seconds)
            )
            if tag := _JUNIT_TAGS.get(result.status):
                ElementTree.SubElement(case, tag, type=result.status, message=_NOT_IN_XML.sub("?", result.reason))
    ElementTree.indent(suites)
    ElementTree.ElementTree(suites).write(path, encoding="utf-8", xml_declaration=True)
