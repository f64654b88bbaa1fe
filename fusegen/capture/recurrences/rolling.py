"""Rolls unrolled loops up again: first each chain of steps that pass values on, then what is done with the values.

After a chain is rolled, its values are slices of its stacked results. The work on them is a loop with no carries.
"""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import arguments_of, example_of, is_plain_tensor, name_of
from fusegen.capture.recurrences import hazards
from fusegen.capture.recurrences.bodies import function_of
from fusegen.capture.recurrences.hoisting import is_pointwise
from fusegen.capture.recurrences.loops import (
    MANY_STEPS,
    Note,
    Planned,
    Run,
    add_call,
    add_loop,
    copy_like,
    plan_loop,
    size_of,
)
from fusegen.capture.recurrences.slices import can_be_written, joined, slices, stride_of_writes, write_slices
from fusegen.capture.recurrences.steps import Shape, Unrolled
from fusegen.capture.recurrences.templates import LEAST_STEPS, Instance, Matcher, Template, is_part, leaves_of, type_of
from fusegen.torch_internals.aot_cache import cacheable
from fusegen.torch_internals.operators import enter_autocast, exit_autocast, faking
from fusegen.torch_internals.tensors import is_overwritten

SMALL_BYTES = 2**21  # a step on such tensors takes about as long as a launch
NEAREST = 16  # earlier nodes of its kind, among which a node's counterpart is sought
TRIES = 3  # for the nodes of one kind and one line
_JOINS = ("stack", "cat", "concat", "concatenate")

Key = tuple[fx.Node, int | None]  # a node of a template, and which part of it
Escapes = dict[Key, dict[int, fx.Node]]  # the values that are read outside the loop, by their steps


@cacheable
def _start(value: Any, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype).expand(shape)
    return torch.full(shape, value, dtype=dtype, device=device)


def _erase_unused(nodes: Sequence[fx.Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


class _Loop:
    """A template with its instances, from the first step to the last."""

    def __init__(self, template: Template, instances: Sequence[Instance]) -> None:
        self.template, self.instances, self.count = template, instances, len(instances)
        self.inside, self.sliced = (
            {step[n] for step in instances for n in some} for some in (template.nodes, template.slices)
        )
        self.starts = [instances[0][carry] for carry in template.carries]
        self.bases = [instances[0][each] for each in template.slices]

    def _example(self, node: fx.Node) -> Any:
        """Of an input. It needs a gradient if that of any step does."""
        like, own = example_of(node), (example_of(step.get(node, node)) for step in self.instances)
        if not isinstance(like, Tensor) or like.requires_grad or not any(getattr(x, "requires_grad", 0) for x in own):
            return like
        with faking([like]):
            return like.detach().requires_grad_()

    def plan(self, results: Sequence[Any], wanted: Sequence[bool], place: fx.Node) -> Planned:
        template, inputs = self.template, [*self.template.carries, *self.template.slices, *self.template.others]
        if any(map(hazards.written_by, template.nodes)):
            raise Unrolled("its body updates a tensor in place")
        body = function_of(template.nodes, inputs, [node for node, _ in results])

        def step(*args: Any) -> list[Tensor]:
            return [made if part is None else made[part] for made, (_, part) in zip(body(*args), results, strict=True)]

        examples = [*map(self._example, inputs)]
        with faking(examples), torch.enable_grad():
            stacked = [x.expand(self.count, *x.shape) if n in template.slices else x for n, x in zip(inputs, examples)]
        run = Run(Shape(len(template.carries), len(template.slices)), tuple(wanted), False)
        return plan_loop(step, stacked, place, self.count, run)

    def stacked_slices(self, matcher: Matcher, like: fx.Node) -> list[fx.Node]:
        cuts = (matcher.sliced[first] for first in self.bases)
        return [
            add_call(like.graph, like, example_of(cut.base), slices, *cut, *stride, self.count)
            for cut, stride in zip(cuts, self.template.slices.values(), strict=True)
        ]

    def reads_from_outside(self) -> int:
        users = {user for node in self.inside for user in node.users} - self.inside
        return sum(isinstance(leaf, fx.Node) and leaf in self.inside for user in users for leaf in leaves_of(user)[1])

    def escapes(self, live: set[fx.Node]) -> Escapes:
        """A view or a size stays where it is, and so reads the loop's values from outside."""
        found, staying = Escapes(), set[fx.Node]()

        def is_read(node: fx.Node) -> bool:
            return any(user in live and (user not in self.inside or user in staying) for user in node.users)

        for number, step in reversed([*enumerate(self.instances)]):
            for node in reversed(self.template.nodes):
                parts = [user for user in step[node].users if is_part(user) and user not in self.inside]
                for value in (*parts, step[node]):
                    is_own = is_plain_tensor(value) and not hazards.is_view(value)
                    if is_own and is_read(value):
                        found.setdefault((node, value.args[1] if value in parts else None), {})[number] = value
                        live = live - {value} if value in parts else live
                    elif is_read(value):
                        if hazards.has_own_gradient(value):
                            raise Unrolled("an autograd function in it returns a view that is read outside")
                        staying.add(value)
        return found


class Roller:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.notes, self.kinds = graph, list[Note](), dict[fx.Node, Hashable]()
        self.matcher = Matcher(graph, self.kinds)
        self.stand_ins: dict[fx.Node, fx.Node] = {}  # for each slice that replaces a value, a node like that value

    def run(self) -> list[Note]:
        joins = [n for n in self.graph.nodes if name_of(n) in _JOINS and len(n.all_input_nodes) >= LEAST_STEPS]
        if joins or self.matcher.sliced:
            for base, writes in self._writes().items():
                self._forward_writes(base, writes)
            self._roll_chains()
            for join in joins:
                self._roll_join(join)
            self._roll_writes()
            self._finish()
        return self.notes

    def _note(self, like: fx.Node, text: str) -> None:
        self.notes.append(Note(like.meta.get("stack_trace") or "", text))

    def _finish(self) -> None:
        """What is still read one step at a time gets memory of its own, as it has in eager."""
        for part, like in self.stand_ins.items():
            if part.users:
                with self.graph.inserting_after(part):
                    copy = copy_like(part, like)
                part.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
        parts = [part for part in self.stand_ins if part.args]
        _erase_unused([*parts, *(part.args[0] for part in parts if name_of(part.args[0]) == "unbind")])

    # Chains

    def _chain_ending_in(self, last: fx.Node, earlier: Sequence[fx.Node]) -> _Loop | None:
        for template in filter(None, (self.matcher.template(last, each) for each in reversed(earlier))):
            steps = [{node: node for node in (*template.nodes, *template.slices, *template.carries)}]
            while last in template.carries.values():
                roots = {source: steps[-1][carry] for carry, source in template.carries.items()}
                agree = all(roots[source] is steps[-1][carry] for carry, source in template.carries.items())
                if not (agree and (step := self.matcher.match(template, roots, steps[-1]))):
                    break
                steps.append(step)
            if len(steps) >= LEAST_STEPS:
                return _Loop(template, steps[::-1])
        return None

    def _roll_chains(self) -> None:
        """From the graph's end, so that a step ends where the user's does. With gradients, a step that nothing reads is
        left out: its zero gradient could become NaN."""
        live, failures = hazards.live_nodes(self.graph), Counter[Any]()
        alike = defaultdict[Hashable, list[fx.Node]](list)
        nodes = [
            n
            for n in self.graph.nodes
            if n.op.startswith("call") and is_plain_tensor(n) and n not in self.matcher.sliced
        ]
        for node in nodes:
            alike[self.matcher.kind(node)].append(node)
        done: set[fx.Node] = set()
        for node in reversed(nodes):
            earlier, line = alike[kind := self.matcher.kind(node)], node.meta.get("stack_trace")
            earlier.pop()
            is_dead = node not in live and example_of(node).requires_grad
            if node in done or is_dead or len(earlier) < LEAST_STEPS - 1 or failures[kind, line] >= TRIES:
                continue
            if not (loop := self._chain_ending_in(node, [n for n in earlier[-NEAREST:] if n not in done])):
                failures[kind, line] += 1
                continue
            done |= loop.inside
            try:
                self._roll_chain(loop, live, node)
            except Unrolled as reason:
                self._note(node, f"{loop.count} steps were left unrolled, because {reason}")
            self.matcher = Matcher(self.graph, self.kinds)
            done.update(n for n in nodes if n not in self.matcher.position)

    def _roll_chain(self, loop: _Loop, live: set[fx.Node], like: fx.Node) -> None:
        template, escapes, last = loop.template, loop.escapes(live), loop.count - 1
        sources: list[Key] = [(source, None) for source in template.carries.values()]
        place, values = self._place_of(loop, escapes), [value for each in escapes.values() for value in each.values()]
        # Of each start that becomes a slice, as the state before the first step.
        readers: dict[fx.Node, list[fx.Node]] = {}
        for carry, start, key in zip(template.carries, loop.starts, sources, strict=True):
            if start not in readers and (found := self._readers_of(start, escapes.get(key, {}), loop, place)):
                readers[start], own = found, escapes.pop(key)
                escapes[carry, None] = {0: start} | {step + 1: value for step, value in own.items() if step != last}
                escapes |= {key: {last: own[last]}} if last in own else {}
        stacked = [key for key, own in escapes.items() if key not in sources or [*own] != [last]]
        if not (template.slices or any(len(escapes[key]) >= last for key in stacked)):
            raise Unrolled("it reads no slices, and collects no results")
        if (
            loop.count < MANY_STEPS
            and max(size_of(example_of(n)) for n in template.nodes if is_plain_tensor(n)) > SMALL_BYTES
        ):
            raise Unrolled("they are few and large, so their launches cost next to nothing")
        wanted = [key in escapes and key not in (*stacked, *sources[:n]) for n, key in enumerate(sources)]
        planned = loop.plan([*sources, *stacked], wanted + [True] * len(stacked), place)
        if loop.count < MANY_STEPS and not stacked and is_pointwise(planned.steps.forward):
            raise Unrolled("so few fuse into one kernel as they are")
        users = {user for key in stacked for value in escapes[key].values() for user in value.users} - loop.inside
        if planned.stores_results and not all(name_of(u) in (*_JOINS, "setitem") or u.op == "output" for u in users):
            raise Unrolled("a value of all its steps together would take too much memory")
        with self.graph.inserting_before(place):
            starts = [self._as_carry(start, carry) for start, carry in zip(loop.starts, template.carries, strict=True)]
            operands = [*starts, *loop.stacked_slices(self.matcher, like), *template.others]
            call = add_loop(planned, like, loop.count, operands)
            for number, key in itertools.compress(enumerate((*sources, *stacked)), planned.run.wanted):
                made = add_call(self.graph, like, planned.examples[number], operator.getitem, call, number)
                if number >= len(sources):
                    made = add_call(self.graph, like, [None] * loop.count, torch.unbind, made, 0)
                for step, value in sorted(escapes[key].items()):
                    part = (
                        made
                        if number < len(sources)
                        else add_call(self.graph, value, None, operator.getitem, made, step)
                    )
                    self._stand_in(part, value, readers.get(value))
                    live.add(part)
        _erase_unused([*loop.inside, *loop.sliced, *values])
        self._note(like, f"{loop.count} steps were rolled into a loop")

    def _place_of(self, loop: _Loop, escapes: Escapes) -> fx.Node:
        """Where the whole loop can run: after its operands, and before anything reads its results."""
        bases, others = [self.matcher.sliced[first].base for first in loop.bases], loop.template.others
        operands = [each for each in (*loop.starts, *bases, *others) if isinstance(each, fx.Node)]
        first, end = min(loop.inside), max(loop.inside)
        place = max([first, *(each.next for each in operands)])
        users = {user for own in escapes.values() for value in own.values() for user in value.users} - loop.inside
        if not loop.inside.isdisjoint(operands) or any(user < place for user in users):
            raise Unrolled("one of its results is needed before all of its operands are known")
        hazards.check_one_mode(first, end)
        self._check_slices(loop, place)
        hazards.check_unwritten([*loop.inside, *loop.sliced, *others], min(loop.inside | loop.sliced), end)
        hazards.check_unwritten(loop.starts, first, max(loop.instances[0][node] for node in loop.template.nodes))
        return place

    def _check_slices(self, loop: _Loop, place: fx.Node) -> None:
        """They are taken again there, so autograd must be in the mode that it was in."""
        cuts = self.matcher.sliced
        own = [n for n in loop.sliced if n not in self.stand_ins and example_of(cuts[n].base).requires_grad]
        if taken := [node.args[0] if is_part(node) else node for node in own]:
            hazards.check_one_mode(min(place, *taken), max(place, *taken), (enter_autocast, exit_autocast))
        if not all(can_be_written(cuts[n], stride) for n, stride in loop.template.slices.items() if n in own):
            raise Unrolled("its slices overlap or leave gaps, so their gradient would be a scatter")

    def _readers_of(self, start: Any, values: dict[int, fx.Node], loop: _Loop, place: fx.Node) -> list[fx.Node]:
        """Those that read a carry's start as others read its later values."""
        if not (isinstance(start, fx.Node) and 0 in values) or type_of(start) != type_of(values[0]):
            return []
        kinds = {self.matcher.kind(user) for user in values[0].users if user not in loop.inside}
        users = (
            user for user in start.users if user not in loop.inside and user >= place and not hazards.is_view(user)
        )
        alike = [user for user in users if self.matcher.kind(user) in kinds and name_of(user) not in _JOINS]
        return [] if is_overwritten(example_of(start)) else [user for user in alike if user.op != "output"]

    def _as_carry(self, start: Any, carry: fx.Node) -> fx.Node:
        if isinstance(start, fx.Node) and type_of(start) == type_of(carry):
            return start
        like = example_of(carry)
        return add_call(self.graph, carry, like, _start, start, like.shape, like.dtype, like.device)

    def _stand_in(self, part: fx.Node, value: fx.Node, readers: Sequence[fx.Node] | None) -> None:
        part.meta["example_value"], self.stand_ins[part] = example_of(value), value
        value.replace_all_uses_with(part, lambda user: user in readers if readers else part < user)

    # Loops with no carries

    def _runs(self, values: Sequence[Any]) -> Iterator[tuple[int, _Loop]]:
        """From the last. Each with the position of its first value."""
        stop = len(values)
        while stop >= LEAST_STEPS:
            last, steps = values[stop - 1], list[Instance]()
            template = all(map(is_plain_tensor, values[stop - 2 : stop])) and self.matcher.template(
                last, values[stop - 2]
            )
            while template and template.slices and not template.carries and len(steps) < stop:
                if not (
                    step := self.matcher.match(
                        template, {last: values[stop - 1 - len(steps)]}, steps[-1] if steps else None
                    )
                ):
                    break
                steps.append(step)
            if template and len(steps) >= LEAST_STEPS:
                yield stop - len(steps), _Loop(template, steps[::-1])
            stop -= len(steps) if len(steps) >= LEAST_STEPS else 1

    def _all_steps(self, loop: _Loop, last: fx.Node, readers: Sequence[fx.Node]) -> fx.Node | None:
        """The stacked values that end in `last`, which the readers take."""
        nodes, place = loop.inside | loop.sliced, max(loop.inside).next if loop.inside else readers[-1]
        try:
            hazards.check_unwritten([*nodes, *loop.template.others], min(nodes), readers[-1])
            hazards.check_one_mode(readers[0], readers[-1])
            self._check_slices(loop, place)
            if loop.inside:
                hazards.check_one_mode(min(loop.inside), place.prev)
            if any(map(hazards.has_own_gradient, loop.template.nodes)) and loop.reads_from_outside() > loop.count:
                raise Unrolled("the result of an autograd function in it is also read elsewhere")
            planned = loop.plan([(last, None)], [True], place) if loop.inside else None
        except Unrolled as reason:
            self._note(last, f"{loop.count} steps were left unrolled, because {reason}")
            return None
        with self.graph.inserting_before(place):
            stacked = loop.stacked_slices(self.matcher, last)
            if not planned:
                return stacked[0]
            call = add_loop(planned, last, loop.count, [*stacked, *loop.template.others])
            self._note(last, f"{loop.count} independent steps are done at once")
            return add_call(self.graph, last, planned.examples[0], operator.getitem, call, 0)

    def _roll_join(self, join: fx.Node) -> None:
        given = arguments_of(join, "tensors", "dim") or {}
        values, dim = given.get("tensors"), given.get("dim", 0)
        if not isinstance(values, list | tuple) or type(dim) is not int or not is_plain_tensor(join):
            return
        if len({example_of(value).dim() for value in values}) > 1:  # a cat may skip an empty vector
            return
        pieces, loops = [(value, False) for value in values], []
        for first, loop in [*self._runs(values)]:
            if stacked := self._all_steps(loop, values[first + loop.count - 1], [join]):
                pieces[first : first + loop.count] = [(stacked, True)]
                loops.append(loop)
        if loops:
            with self.graph.inserting_before(join):
                whole = add_call(
                    self.graph, join, None, joined, *map(list, zip(*pieces)), dim, name_of(join) == "stack"
                )
                join.replace_all_uses_with(copy_like(whole, join))
            self._retire([join], loops)

    def _retire(self, sinks: Sequence[fx.Node], loops: Sequence[_Loop]) -> None:
        nodes = [node for loop in loops for node in loop.inside | loop.sliced if node not in self.stand_ins]
        _erase_unused([*sinks, *nodes])
        self.matcher = Matcher(self.graph, self.kinds)

    def _writes(self) -> dict[fx.Node, list[fx.Node]]:
        writes = defaultdict[fx.Node, list[fx.Node]](list)
        for node in (node for node in self.matcher.sliced if name_of(node) == "setitem"):
            writes[node.args[0]].append(node)
        return writes

    def _forward_writes(self, base: fx.Node, writes: Sequence[fx.Node]) -> None:
        """A step that reads what an earlier one wrote, as in `out[t] = f(out[t - 1])`, takes that value instead."""
        cuts, memory = self.matcher.sliced, hazards.memory_of([base])
        written, own = {repr(cuts[write].entries): write for write in writes}, set(writes)
        reads = [
            user for user in base.users if user not in own and user in cuts and repr(cuts[user].entries) in written
        ]
        if not (reads and stride_of_writes([cuts[write] for write in writes])):
            return
        last = max(user for read in reads for user in (read, *read.users))
        if any(
            memory & hazards.memory_of(hazards.written_by(n))
            for n in hazards.between(writes[0], max(last, writes[0]))
            if n not in own
        ):
            return
        for read in reads:
            value = (write := written[repr(cuts[read].entries)]).args[2]
            if write < read and is_plain_tensor(value) and hazards.may_stand_for(value, read):
                read.replace_all_uses_with(value)
                self.graph.erase_node(read)
        self.matcher = Matcher(self.graph, self.kinds)

    def _roll_writes(self) -> None:
        """Into slices of one tensor, which nothing else touches meanwhile."""
        for base, own in self._writes().items():
            for first, loop in [*self._runs([write.args[2] for write in own])]:
                run = own[first : first + loop.count]
                cuts, memory = [self.matcher.sliced[write] for write in run], hazards.memory_of([base])
                stride, others = stride_of_writes(cuts), set(hazards.between(run[0], run[-1])).difference(run)
                if not stride or any(memory & hazards.memory_of(node.all_input_nodes) for node in others):
                    continue
                with faking([example_of(base)]):
                    fits = repr(example_of(base)[cuts[0].entries].shape) == repr(example_of(run[0].args[2]).shape)
                if fits and (stacked := self._all_steps(loop, run[-1].args[2], run)):
                    with self.graph.inserting_before(run[-1]):
                        add_call(self.graph, run[-1], None, write_slices, *cuts[0], *stride, stacked)
                    self._retire(run, [loop])
