"""The tables of a page. A new tab is a function that yields its rows, and a row of `TABS`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fusegen.codegen.kernels import describe, short_op
from fusegen.debug.page.facts import Facts, Link, bytes_text, tensors_text
from fusegen.debug.refusals import actionable
from fusegen.debug.stages import places
from fusegen.ir.program import Call, Origin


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


def _op(facts: Facts, origin: Origin, work: str) -> Cell:
    return Cell(short_op(origin), [*facts.places(work, [origin]), facts.link(work, origin)])


def _kernels(facts: Facts) -> Iterator[Row]:
    total = sum(kernel.moved_bytes for kernel in facts.report.kernels) or 1
    for kernel in facts.report.kernels:
        yield {
            "Kernel": Cell(links=[facts.link(kernel.name)], note=", ".join(kernel.ops)),
            "Moves": size(kernel.moved_bytes),
            "Share": Cell(f"{kernel.moved_bytes / total:.0%}", number=kernel.moved_bytes),
            "Launches": count(kernel.launches),
            "Plan": Cell(kernel.strategy),
            "Lines": Cell(places(kernel.lines, most=3)),
        }


def _refusals(facts: Facts) -> Iterator[Row]:
    for refusal, times in actionable(facts.report.refusals):
        yield {
            "This": _op(facts, refusal.first, refusal.kernels[0]),
            "and this": _op(facts, refusal.second, refusal.kernels[1]),
            "stay apart because": Cell(refusal.reason, note=refusal.advice),
            "Times": count(times),
        }


def _products(facts: Facts) -> Iterator[Row]:
    assert facts.stages.program
    products = (op.origins[0] for op in facts.stages.program.operations if isinstance(op, Call) and op.as_loop)
    unweighed = "called: no kernel was weighed against the library, with this target, shape and options"
    for origin, verdict in (dict.fromkeys(products, unweighed) | dict(facts.schedule.verdicts)).items():
        if works := facts.at_node[origin.node]:
            choice, _, reason = verdict.partition(": ")
            links = [*facts.places(next(iter(works)), [origin]), *(facts.link(work, origin) for work in works)]
            yield {"Product": Cell(origin.node, links), "Is": Cell(choice), "Why": Cell(reason)}


def _calls(facts: Facts) -> Iterator[Row]:
    alike = defaultdict(list)
    for key, call in facts.calls.items():
        alike[call.kind, call.name, *call.origins[0][2:4]].append(key)
    for key, *others in sorted(alike.values(), key=lambda keys: facts.kind(keys[0])):
        yield {
            "Op": Cell(links=[facts.link(key)]),
            "Kind": Cell(facts.kind(key)),
            "Line": Cell(links=facts.places(key, facts.calls[key].origins[:1])),
            "Calls": count(1 + len(others)),
        }


def _microseconds(number: float) -> Cell:
    return Cell(f"{number:,.0f} µs", number=number)


def _collectives(facts: Facts) -> Iterator[Row]:
    for exchange in facts.schedule.exchanges:
        works = dict.fromkeys(filter(None, map(facts.work_of, exchange.hidden_by)))
        nothing = "nothing" if exchange.independent else "nothing: all other work feeds it or needs it"
        yield {
            "Collective": Cell(
                links=[facts.link(facts.work_of(exchange.start))], note=", ".join(tensors_text(exchange.start.reads))
            ),
            "On the link": _microseconds(exchange.on_the_link),
            "Exposed": _microseconds(exchange.exposed),
            "Hidden by": Cell(links=[facts.link(work) for work in works]) if works else Cell(nothing),
        }


def _partitions(facts: Facts) -> Iterator[Row]:
    for name, launches in facts.launches.items():
        for launch in (launch for launch in launches if len(launch.nests) > 1):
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
    Tab("kernels", "Kernels", _kernels, "Bytes are those of all of a kernel's launches.", "No kernels.", "Moves"),
    Tab(
        "refusals",
        "Not fused",
        _refusals,
        "Ops that a change of yours may bring into one kernel. schedule.txt lists every refused fusion.",
        "Nothing that you could change keeps two kernels apart.",
    ),
    Tab(
        "products",
        "Products",
        _products,
        "Why each matrix product is generated or called. Times are predicted, for the product with the ops named.",
        "No matrix products.",
    ),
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
