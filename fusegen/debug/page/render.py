"""A graph's index.html: the user's source, the graph and the tables on the left, and a kernel on the right."""

import functools
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusegen.debug.page.facts import Facts, Link, bytes_text, tensors_text, time_text
from fusegen.debug.page.tabs import TABS, rows_of
from fusegen.debug.summary import KernelInfo
from fusegen.ir.program import Call, Origin
from fusegen.scheduler.plans import Launch

CONTEXT = 5  # lines of source shown around each line that became part of the graph
_PREAMBLE = re.compile(r"(?:(?:#|//|import |from |namespace |using ).*\n|\n)*")
_CALL_NOTES = {"library": "a library call", "fallback": "a fallback: fusegen cannot generate it, so it runs in ATen"}


class Article(NamedTuple):
    """What the right pane shows of a kernel or a call."""

    work: str
    summary: str
    places: list[tuple[Link, str]]  # each with its line of source
    reads: list[str]
    writes: list[str]
    path: str = "wrapper.py"
    preamble: Sequence[str] = ()  # the header and the imports, which would push the code out of view
    code: Sequence[str] = ()


def _highlighted(code: str, path: str) -> list[str]:
    """HTML for each line. Pygments escapes the text."""
    from markupsafe import Markup
    from pygments import formatters, highlight, lexers

    lexer = (lexers.CppLexer if path.endswith(".cpp") else lexers.PythonLexer)(stripnl=False)
    return [*map(Markup, highlight(code, lexer, formatters.HtmlFormatter(nowrap=True)).split("\n"))]


@functools.lru_cache(16)
def _source_lines(text: str) -> list[str]:
    return _highlighted(text, ".py")


def _sources(origins: Iterable[Origin]) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    used: dict[str, dict[int, str]] = defaultdict(dict)
    for origin in origins:
        used[origin.file][origin.line] = origin.code
    for file, codes in used.items():
        lines = _source_lines("".join(linecache.getlines(file)))
        if max(codes) >= len(lines):  # typed at a prompt, or gone since
            yield file, sorted(codes.items())
            continue
        shown = {n for line in codes for n in range(max(line - CONTEXT, 1), min(line + CONTEXT + 1, len(lines)))}
        yield file, [(number, lines[number - 1]) for number in sorted(shown)]


def _article(facts: Facts, work: str, steps: Sequence[Launch | Call], summary: list[str]) -> Article:
    origins = [origin for step in steps for origin in step.origins]
    codes = {origin.node: origin.code for origin in origins}
    if time := facts.times.get(work):
        taken = f"{time_text(time.microseconds)} {'predicted' if time.measured is None else 'measured'}"
        summary[1:1] = taken, f"moves {bytes_text(time.moved_bytes)}"
    return Article(
        work,
        " · ".join(filter(None, summary)),
        [(link, codes[link.node]) for link in facts.places(work, origins)],
        tensors_text(buffer for step in steps for buffer in step.reads),
        tensors_text(buffer for step in steps for buffer in step.writes),
    )


def _kernel_article(facts: Facts, kernel: KernelInfo) -> Article:
    lines = _highlighted(kernel.source, path := facts.generated.path_of[kernel.name])
    start = preamble[0].count("\n") if (preamble := _PREAMBLE.match(kernel.source)) else 0
    article = _article(facts, kernel.name, facts.launches[kernel.name], [kernel.strategy, str(kernel.resources or "")])
    return article._replace(path=path, preamble=lines[:start], code=lines[start:])


@functools.cache
def template(name: str) -> Any:
    import jinja2
    from pygments.formatters import HtmlFormatter

    loader = jinja2.PackageLoader(__package__, "assets")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"bytes": bytes_text, "time": time_text}
    environment.globals["token_styles"] = "\n".join(HtmlFormatter(style="friendly").get_token_style_defs(".code"))
    return environment.get_template(name)


def render(facts: Facts, index: str, forward: Path | None) -> str:
    """`index` is the name of the dump's index page, and `forward` a backward graph's forward folder."""
    origins, verdicts = [node.origin for node in facts.nodes if node.origin.file], dict(facts.schedule.verdicts)
    sources = dict(_sources(origins))
    numbers = {file: number for number, file in enumerate(sources)}
    articles = [_kernel_article(facts, kernel) for kernel in facts.report.kernels]
    for key, call in facts.calls.items():
        summary = [_CALL_NOTES[call.kind], verdicts.get(call.origins[0], "")]
        articles.append(_article(facts, key, facts.groups[key], summary))
    return template("page.html").render(
        facts=facts,
        index=index,
        forward=forward and forward.name,
        sources=sources,
        traced={(origin.file, origin.line) for origin in origins},
        line_id=lambda file, line: f"{numbers[file]}-{line}" if file in numbers else "",
        articles=articles,
        tabs=[(tab, rows) for tab in TABS if (rows := rows_of(tab, facts)) or tab.empty],
    )
