"""Makes a failing program smaller while it still fails."""

import math
import re
import time
from dataclasses import replace


def _with_line_as(program, line, other):
    """The line's readers take the other value."""
    return replace(
        program,
        lines=tuple(each._replace(code=other, reference=None) if each is line else each for each in program.lines),
    )


def _smaller(program):
    """The largest steps come first."""
    for name in program.outputs if program.outputs[1:] else ():
        yield replace(program, outputs=(name,))
    for setting in ("trains", "dynamic"):
        if getattr(program, setting):
            yield replace(program, **{setting: False})
    for line in program.lines:
        if line.name not in program.outputs:
            yield replace(program, lines=program.lines[: program.lines.index(line) + 1], outputs=(line.name,))
    for name in program.outputs if program.outputs[2:] else ():
        yield replace(program, outputs=tuple(other for other in program.outputs if other != name))
    names = {line.name for line in (*program.inputs, *program.lines)}
    for line in reversed(program.lines):
        operand = next((word for word in re.findall(r"\w+", line.code) if word in names), line.code)
        if operand != line.code:
            yield _with_line_as(program, line, operand)
    for size in program.sizes:  # its remainder by 16 stays, and with that its alignment
        for value in dict.fromkeys(size.value // (16 * times) * 16 + size.value % 16 for times in (8, 2)):
            if size.least <= value < size.value:
                yield replace(
                    program, sizes=tuple(each._replace(value=value) if each is size else each for each in program.sizes)
                )


def shrink(program, fails, seconds=math.inf):
    deadline, tried = time.monotonic() + seconds, {program}
    candidates = _smaller(program)
    while time.monotonic() < deadline and (other := next(candidates, None)):
        if (other := other.pruned()) not in tried:
            tried.add(other)
            if fails(other):
                program, candidates = other, _smaller(other)
    return program
