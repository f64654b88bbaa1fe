"""Finds the calls for which a module's Python code takes another path than for its example, and exports those too.

Tracing sees no `is` between inputs, no order of a dict's keys, and no size of 1. Each is tried in another trace.
"""

import inspect
import itertools
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor

from fusegen.shipping.exported import Exported, dynamic_sizes, user_inputs
from fusegen.shipping.exporting import Call, Example, check_later_call, export
from fusegen.shipping.inputs import pattern_of
from fusegen.shipping.numbering import Identical, Sizes, fingerprint
from fusegen.torch_internals.aot_export import bounds_of
from fusegen.torch_internals.trees import tree_leaves

MAX_SIZE_CASES = 8
FEW_SYMBOLS = 4  # up to this many, every combination of them is tried at 1
FEW_PATTERNS, MAX_PATTERNS = 5, 15  # the ways in which three inputs, and four, can be the same tensor


def _attempt(example: Example, call: Call) -> Exported | None:
    """None if the module fails on such a call. The saved model then refuses it."""
    level = logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the first trace has shown them
        logging.disable(max(level, logging.ERROR))  # torch logs the failure of a call that the user never made
        try:
            return export(example, call)
        except Exception:
            return None
        finally:
            logging.disable(level)


def _changed(exported: Exported) -> set[str]:
    """Without keys, since those of hooks are new in each trace."""
    return {path.partition("[")[0] for path in exported.unsaved}


def _agree(first: Exported, second: Exported | None, identical: Identical, sizes: Sizes | None = None) -> bool:
    """`sizes` are static in the second alone."""
    if second is None or _changed(first) != _changed(second):
        return False
    return fingerprint(first.program, identical, sizes or {}) == fingerprint(second.program, identical, {})


def _tensors(exported: Exported) -> dict[int, Tensor]:
    values = (node.meta.get("val") for node in user_inputs(exported.program))
    return {leaf: value for leaf, value in enumerate(values) if isinstance(value, Tensor)}


def groups_of(symbols: Sequence[sympy.Symbol]) -> list[tuple[sympy.Symbol, ...]]:
    """Those to try at 1 together, from the smallest."""
    counts = range(1, len(symbols) + 1) if len(symbols) <= FEW_SYMBOLS else (1, len(symbols))
    return [group for count in counts for group in itertools.combinations(symbols, count)]


def _ones(exported: Exported) -> Iterator[tuple[Sequence[sympy.Symbol], Sizes]]:
    """Groups of symbols that may be 1, from the smallest, each with the sizes that then are static."""
    sizes = {place: size.node for place, size in dynamic_sizes(exported.program).items()}
    hints = {s: sympy.solve(size.expr - size.hint, s)[0] for size in sizes.values() for s in size.expr.free_symbols}
    ranges = exported.program.range_constraints
    symbols = [symbol for symbol in hints if symbol in exported.widened or bounds_of(ranges[symbol])[0] == 1]
    choices = groups_of(symbols)  # tracing takes `min(m + n, 3)` for 3, which only m and n together make false
    for test in exported.assumptions():
        tested = tuple(symbol for symbol in symbols if symbol in test.free_symbols)
        if len(tested) > 1 and _fails(test, hints | dict.fromkeys(tested, sympy.S.One)):
            choices.append(tested)
    for chosen in sorted(dict.fromkeys(choices), key=len):
        ones = dict.fromkeys(chosen, sympy.S.One)
        yield chosen, {key: int(s.expr.xreplace(ones)) for key, s in sizes.items() if s.expr.free_symbols <= {*ones}}


def _broadcasts(example: Example, exported: Exported) -> Iterator[Sizes]:
    """Sizes that the user left independent, and that tracing took for equal. In eager one of them may be 1."""
    sizes, minimums = {place: s.node.expr for place, s in dynamic_sizes(exported.program).items()}, example.minimums()
    for place, size in sizes.items():
        if minimums.get(place) in (0, 1) and [*sizes.values()].count(size) > 1:
            yield {place: 1}


class _SizeCases:
    """The first program, and one for each case of sizes of 1 that it does not serve."""

    def __init__(self, example: Example, first: Exported) -> None:
        self.example, self.cases, self.checked = example, [(Call(), first)], 0
        self.traces: dict[frozenset[Any], Exported | None] = {}
        self._check_new_cases()
        for sizes in _broadcasts(example, first):
            self._add(sizes)
        self._check_new_cases()

    def _trace(self, sizes: Sizes) -> Exported | None:
        if (key := frozenset(sizes.items())) not in self.traces:
            self.traces[key] = _attempt(self.example, Call(sizes))
        return self.traces[key]

    def _add(self, sizes: Sizes) -> None:
        if len(self.cases) < MAX_SIZE_CASES and all(known.sizes != sizes for known, _ in self.cases):
            other = self._trace(sizes)
            if other and _can_alternate(self.example, self.cases[0], (Call(sizes), other)):
                self.cases.append((Call(sizes), other))

    def _check_new_cases(self) -> None:
        """Keeps each from the sizes of 1 at which the module does something else, and adds cases for those."""
        while self.checked < len(self.cases):
            (call, exported), excluded = self.cases[self.checked], list[Sequence[sympy.Symbol]]()
            for symbols, more in _ones(exported):
                if not any({*group} <= {*symbols} for group in excluded):
                    sizes, ones = {**call.sizes, **more}, dict.fromkeys(symbols, sympy.S.One)
                    is_tested = any(_fails(test, ones) for test in exported.assumptions())
                    if is_tested or not _agree(exported, self._trace(sizes), {}, more):
                        excluded.append(symbols)
                        self._add(sizes)
            self.cases[self.checked] = call, exported._replace(excluded=excluded)
            self.checked += 1


def _fails(test: Any, values: Mapping[sympy.Symbol, Any]) -> bool:
    try:
        return test.xreplace(values) == sympy.false
    except ZeroDivisionError:
        return False


def _may_be_same(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.device, first.dim()) != (second.dtype, second.device, second.dim()):
        return False
    return all(type(a) is not int or type(b) is not int or a == b for a, b in zip(first.shape, second.shape))


def _groups(exported: Exported) -> list[list[int]]:
    """The inputs that could be one tensor. Those with the most static sizes come first, and stand for the others."""
    tensors, groups = _tensors(exported), list[list[int]]()
    for leaf in sorted(tensors, key=lambda leaf: sum(type(size) is not int for size in tensors[leaf].shape)):
        homes = [group for group in groups if _may_be_same(tensors[group[0]], tensors[leaf])]
        if homes:
            homes[0].append(leaf)
        else:
            groups.append([leaf])
    return [group for group in groups if len(group) > 1]


def _partitions(group: Sequence[int]) -> Iterator[dict[int, int]]:
    """Each way in which these inputs can be the same tensor. The first is that none are."""
    if not group:
        yield {}
        return
    *others, last = group
    for identical in _partitions(others):
        yield identical
        yield from (identical | {last: leaf} for leaf in others if leaf not in identical)


def _identities_to_try(
    example: Example, call: Call, exported: Exported, groups: Sequence[Sequence[int]], given: Sequence[Any]
) -> Sequence[Identical]:
    """Empty if one trace shows that the module does not look. `given` has the leaves of the user's own example."""
    ways = [[*itertools.islice(_partitions(group), MAX_PATTERNS + 1)] for group in groups]
    count, together = math.prod(map(len, ways)), {leaf: group[0] for group in groups for leaf in group[1:]}
    if count > FEW_PATTERNS and _agree(exported, _attempt(example, call._replace(identical=together)), together):
        return []
    if count <= MAX_PATTERNS:
        return [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*ways)][1:]
    firsts = {leaf: next(n for n in group if given[n] is given[leaf]) for group in groups for leaf in group}
    return [{leaf: first for leaf, first in firsts.items() if leaf != first} or together]


def _by_identity(example: Example, call: Call, exported: Exported, given: Sequence[Any]) -> list[tuple[Call, Exported]]:
    """This program and its variants, each with the patterns of identical inputs that it serves."""
    groups = _groups(exported)
    leaves, ways = sorted(itertools.chain(*groups)), _identities_to_try(example, call, exported, groups, given)
    patterns, found = [pattern_of(leaves)], []
    for identical in ways:
        pattern = pattern_of([identical.get(leaf, leaf) for leaf in leaves])
        other = _attempt(example, other_call := call._replace(identical=identical))
        if _agree(exported, other, identical):
            patterns.append(pattern)
        elif other and _can_alternate(example, (call, exported), (other_call, other)):
            found.append((other_call, other._replace(identities=(leaves, [pattern]), excluded=exported.excluded)))
    return [(call, exported._replace(identities=(leaves, patterns)) if ways else exported), *found]


def _can_alternate(example: Example, first: tuple[Call, Exported], second: tuple[Call, Exported]) -> bool:
    """Whether neither program reads state that the other does not save."""
    (call, exported), (other_call, other) = first, second
    try:
        if unsaved := [*exported.unsaved, *other.unsaved]:
            check_later_call(example, other_call, [call, other_call], unsaved)
            check_later_call(example, call, [other_call], unsaved)
    except ValueError:
        return False
    return {*exported.unread} == {*other.unread}


def _spare_keywords(example: Example) -> list[str]:
    """Those that `forward` takes as **kwargs."""
    return [name for name in example.kwargs if name not in inspect.signature(example.model.forward).parameters]


def _most_keys(tree: Any) -> int:
    dicts = [item for item in tree_leaves(tree, is_leaf=lambda item: isinstance(item, dict)) if isinstance(item, dict)]
    return max((max(len(item), _most_keys([*item.values()])) for item in dicts), default=0)


def _with_order(example: Example, call: Call, exported: Exported) -> Exported:
    """Reversal changes which of any two keys comes first, and rotation moves every key."""
    keywords = _spare_keywords(example)
    most = max(len(keywords), _most_keys([example.args, [*example.kwargs.values()]]))
    for reorder in [lambda keys: keys[::-1], lambda keys: keys[1:] + keys[:1]][: max(most - 1, 0)]:
        if not _agree(exported, _attempt(example, call._replace(reorder=reorder)), call.identical):
            return exported._replace(ordered_keywords=keywords)
    return exported


def export_variants(example: Example) -> list[Exported]:
    """The first is for calls like the example, with distinct tensors. Any that accepts a call is right for it."""
    given, example = tree_leaves((example.args, example.kwargs)), example.unshared()
    first = export(example, Call())
    if first.unsaved:
        check_later_call(example, Call(), [Call()], first.unsaved)
    cases = _SizeCases(example, first).cases
    variants = [variant for call, exported in cases for variant in _by_identity(example, call, exported, given)]
    return [_with_order(example, call, exported) for call, exported in variants]
