"""The tables of a page. A new tab is a function that yields its rows, and a row of `TABS`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fusegen.codegen.kernels import describe, short_op
from fusegen.debug.exchanges import exchanges_of
from fusegen.debug.page.facts import Facts, Link, bytes_text, tensors_text, time_text
from fusegen.debug.refusals import boundaries_of
from fusegen.debug.stages import places
from fusegen.ir.program import Origin


class Cell(NamedTuple):
    text: str = ""
    links: Sequence[Link] = ()
    note: str = ""  # in small print below
    number: float | None = None  # what it sorts by, if not by its text
    folded: Sequence[str] = ()  # lines that a click on the text unfolds
    href: str = ""  # another page, which the text links to


Row = dict[str, Cell]  # by heading


class Tab(NamedTuple):
    key: str
    title: str
    rows: Callable[[Facts], Iterable[Row]]
    note: str  # above the table
    empty: str  # in place of a table with no rows. Without it, the tab is left out
    largest_first: str = ""  # the heading that it is sorted by at first
    figure: str = ""  # a template to show above the table. The tab's title then has no count


def count(number: int) -> Cell:
    return Cell(f"{number:,}", number=number)


def size(number: int) -> Cell:
    return Cell(bytes_text(number), number=number)


def duration(microseconds: float) -> Cell:
    return Cell(time_text(microseconds), number=microseconds)


def _op(facts: Facts, origin: Origin, work: str, microseconds: float) -> Cell:
    return Cell(short_op(origin), [*facts.places(work, [origin]), facts.link(work, origin)], time_text(microseconds))


def _time(facts: Facts) -> Iterator[Row]:
    total = sum(each.microseconds for each in facts.times.values()) or 1
    kernels, is_measured = {kernel.name: kernel for kernel in facts.report.kernels}, facts.stages.microseconds
    for work, time in facts.times.items():
        what = f"{kernel.strategy}: {', '.join(kernel.ops)}" if (kernel := kernels.get(work)) else time.shapes
        measured = Cell(number=-1) if time.measured is None else duration(time.measured)
        reached = time.floor / (time.microseconds or 1)
        yield {
            "Kernel or call": Cell(
                links=[facts.link(work)], note=" · ".join(filter(None, [what, places(time.lines, 3)]))
            ),
            "Share": Cell(f"{time.microseconds / total:.0%}", number=time.microseconds),
            "Predicted": duration(time.predicted),
            **({"Measured": measured} if is_measured else {}),
            "Floor": Cell(f"{reached:.0%}", note=time.bound, number=reached),
            "Moves": size(time.moved_bytes),
            "Runs": count(time.calls),
        }


def _refusals(facts: Facts) -> Iterator[Row]:
    alike = defaultdict(list)
    for early, late, refusal in boundaries_of(facts.stages):
        lines = refusal.first[2:4], refusal.second[2:4]
        alike[facts.work_of(early), facts.work_of(late), refusal.reason, *lines].append(refusal)
    rows = sorted(alike.items(), key=lambda row: (not row[1][0].advice, -sum(row[1][0].microseconds) * len(row[1])))
    for (first, second, *_), (refusal, *others) in rows:
        yield {
            "This": _op(facts, refusal.first, first, refusal.microseconds[0]),
            "and this": _op(facts, refusal.second, second, refusal.microseconds[1]),
            "stay apart because": Cell(refusal.reason, note=refusal.advice),
            "Times": count(1 + len(others)),
        }


def _products(facts: Facts) -> Iterator[Row]:
    for origin, verdict in facts.schedule.verdicts:
        if works := facts.at_node[origin.node]:
            choice, _, reason = verdict.partition(": ")
            links = [*facts.places(next(iter(works)), [origin]), *(facts.link(work, origin) for work in works)]
            yield {"Product": Cell(origin.node, links), "Is": Cell(choice), "Why": Cell(reason)}


def _calls(facts: Facts) -> Iterator[Row]:
    for key in sorted((key for key in facts.groups if key in facts.calls), key=facts.kind):
        yield {
            "Op": Cell(links=[facts.link(key)], note=facts.times[key].shapes),
            "Kind": Cell(facts.kind(key)),
            "Line": Cell(links=facts.places(key, facts.calls[key].origins[:1])),
            "Calls": count(facts.times[key].calls),
        }


def _loops(facts: Facts) -> Iterator[Row]:
    for loop in facts.report.loops:
        yield {"Line": Cell(places([(loop.file, loop.line)])), "What became of it": Cell(loop.verdict)}


def _collectives(facts: Facts) -> Iterator[Row]:
    for exchange in exchanges_of(facts.stages):
        works = dict.fromkeys(filter(None, map(facts.work_of, exchange.hidden_by)))
        nothing = "nothing" if exchange.independent else "nothing: all other work feeds it or needs it"
        yield {
            "Collective": Cell(
                links=[facts.link(facts.work_of(exchange.start))], note=", ".join(tensors_text(exchange.start.reads))
            ),
            "On the link": duration(exchange.on_the_link),
            "Exposed": duration(exchange.exposed),
            "Hidden by": Cell(links=[facts.link(work) for work in works]) if works else Cell(nothing),
        }


def _partitions(facts: Facts) -> Iterator[Row]:
    for name, launches in facts.launches.items():
        for launch in (launch for launch in launches if len(launch.nests) > 1 and not launch.steps):
            members = [tensors_text(nest.writes)[0] for nest in launch.nests]
            how = "from a table" if launch.table else "side by side"
            plans = "; ".join(dict.fromkeys(part.strategy if launch.table else describe(part) for part in launch.parts))
            yield {
                "Kernel": Cell(links=[facts.link(name)]),
                "Members": Cell(f"{len(members)}, {how}", folded=members),
                "Why together": Cell(launch.note, note=plans),
            }


def _memory(facts: Facts) -> Iterator[Row]:
    makers = {buffer: moment.step for moment in facts.memory.moments for buffer in moment.step.writes}
    for buffer, taken in facts.memory.at_peak.items():
        work = facts.work_of(makers[buffer]) if buffer in makers else ""
        yield {
            "Live at the peak": Cell(tensors_text([buffer])[0]),
            "Size": size(taken),
            "Kind": Cell("saved activation" if buffer in facts.memory.saved else "result"),
            "Made by": Cell(links=[facts.link(work)]) if work else Cell("the forward pass" * (buffer not in makers)),
        }


TABS = (
    Tab(
        "time",
        "Time",
        _time,
        "Times are predicted, unless fusegen run --measure has added measured ones. Floor is the share of that time"
        " which the bytes or the arithmetic would take at the device's peak rate.",
        "Nothing runs.",
        "Share",
    ),
    Tab(
        "refusals",
        "Not fused",
        _refusals,
        "Each place where a result passes through memory, or two kernels read the same, with both predicted times."
        " Those that a change of yours may remove come first.",
        "No kernel shares memory with another, or with a call.",
    ),
    Tab(
        "products",
        "Products",
        _products,
        "Why each matrix product is generated or called. Times are predicted, for the product with the ops named.",
        "No matrix products.",
    ),
    Tab("loops", "Loops", _loops, "Scans, and Python loops whose steps are alike.", ""),
    Tab("calls", "Calls", _calls, "Library calls, and fallbacks: ops that fusegen cannot generate.", "No calls."),
    Tab(
        "collectives",
        "Collectives",
        _collectives,
        "Times are predicted by the link model. Exposed is the part for which the processor stands idle.",
        "",
    ),
    Tab(
        "partitions",
        "Partitions",
        _partitions,
        "Independent pieces of work, such as the members of a foreach list, that share one launch.",
        "No launch is shared.",
    ),
    Tab(
        "memory",
        "Memory",
        _memory,
        "Live memory at each step. It leaves out parameters, other inputs and the libraries' workspaces.",
        "Nothing is allocated.",
        "Size",
        figure="memory.html",
    ),
)


def rows_of(tab: Tab, facts: Facts) -> list[Row]:
    rows = list(tab.rows(facts))
    return sorted(rows, key=lambda row: -(row[tab.largest_first].number or 0)) if tab.largest_first else rows
