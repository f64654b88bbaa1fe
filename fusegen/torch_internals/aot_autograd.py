"""Runs AOTAutograd and its partitioner, with the patches that they need."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch import aot_autograd, partitioners
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, PlainTensorMeta
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified
from torch._higher_order_ops.invoke_subgraph import InvokeSubgraphAutogradOp
from torch._prims_common import suggest_memory_format
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fusegen.torch_internals.aot_cache import Compiled, Store, caching_in
from fusegen.torch_internals.collectives import partitioning_around_collectives, tracing_every_collective


def _mark_donated(backward: fx.GraphModule) -> None:
    """Marks the saved tensors that only this graph can see. Clearing torch's list keeps retain_graph=True allowed."""
    context = torch._guards.TracingContext.try_get()
    donated = (context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or []
    placeholders = backward.graph.find_nodes(op="placeholder")
    for position in donated:
        placeholders[position].meta["is_donated"] = True
    donated.clear()


def _bare_mutations(module: fx.GraphModule, input_count: int) -> tuple[int, ...] | None:
    """The inputs whose versions a call must advance, if the graph needs nothing else done before or after it."""
    context = torch._guards.TracingContext.try_get()
    facts = context and context.fw_metadata
    if not facts or context.fakify_first_call or facts.grad_enabled_mutation is not None or facts.tokens:
        return None
    needs_views = facts.num_outputs_aliased or facts.num_intermediate_bases
    if needs_views or facts.num_mutated_inp_runtime_indices or facts.dynamic_outputs:
        return None
    inputs = [type(node.meta.get("desc")).__name__ for node in module.graph.find_nodes(op="placeholder")]
    outputs = module.graph.output_node().meta.get("desc", [None])
    is_plain = all(type(out).__name__ == "PlainAOTOutput" and out.idx == n for n, out in enumerate(outputs))
    is_plain &= len(inputs) == input_count and set(inputs) <= {"PlainAOTInput", "ParamAOTInput", "BufferAOTInput"}
    return tuple(facts.mutated_graph_handled_indices_seen_by_autograd) if is_plain else None


def _unwrapped(compiled: Compiled, attributes: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """Skips AOTAutograd's wrapper, which costs about as much as a launch."""
    call, mutated = compiled.call, compiled.bare_mutations
    is_grad_enabled, set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled

    def forward(*args: Any) -> Any:
        inputs = [*attributes, *args]
        if mutated:
            torch._C._increment_version([inputs[position] for position in mutated])
        if not is_grad_enabled():
            return call(inputs)
        set_grad_enabled(False)
        try:
            return call(inputs)
        finally:
            set_grad_enabled(True)

    return forward


def _with_zeros(node: Any) -> Any:
    """Compiled autograd traces the backward graph itself, and so bypasses what would make them."""
    node.materialize_grads = True
    return BackwardCFunction._compiled_autograd_key(node)


def _passing_none(call: Callable[..., Any]) -> Callable[..., Any]:
    """The backward graph is given None for a result that has no gradient."""

    def forward(*args: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        for result in (results := call(*args)):
            node: Any = getattr(result, "grad_fn", None)
            if type(node).__name__ == "CompiledFunctionBackward" and node._sequence_nr() >= first:
                node.materialize_grads, type(node)._compiled_autograd_key = False, _with_zeros
                break
        return results

    return forward


def attributes_of(graph: fx.GraphModule) -> dict[str, torch.Tensor]:
    """The tensors that Dynamo keeps on the module, such as an optimizer's state. They come before the arguments."""
    return dict(graph.named_parameters(remove_duplicate=False)) | dict(graph.named_buffers(remove_duplicate=False))


def _may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    span = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1):
        if stride < span:
            return True
        span += (size - 1) * stride
    return False


def _tangent_layout(output: torch.Tensor, *args: Any, stock: Any = MemoryFormatMeta.from_tensor, **kwargs: Any) -> Any:
    """A gradient is expected in its output's strides, unless those put several elements at one address."""
    layout = stock(output, *args, **kwargs)
    if layout.stride is not None and output.layout is torch.strided and _may_overlap(layout.size, layout.stride):
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return layout


def _in_format(layout: torch.memory_format, grad: torch.Tensor | None) -> torch.Tensor | None:
    if grad is None:
        return None
    has_no_offset = statically_known_true(grad.storage_offset() == 0)
    return grad.contiguous(memory_format=layout) if has_no_offset else grad.clone(memory_format=layout)


def _call_region(*args: Any, stock: Any = InvokeSubgraphAutogradOp.apply) -> Any:
    """A region is traced again for each layout of its gradients, such as a mean's expanded one. This gives them one."""
    results = stock(*args)
    for result in results:
        if isinstance(result, torch.Tensor) and result.requires_grad and result.layout is torch.strided:
            result.register_hook(functools.partial(_in_format, suggest_memory_format(result)))
    return results


def run_aot_autograd(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule, str], tuple[Callable[[list[Any]], Any], Any]],
    store: Store | None,
    **settings: Any,
) -> tuple[Callable[..., Any], Collection[int]]:
    """Returns the compiled function, and which of the attributes and arguments it mutates.

    `compiler` gets each ATen graph with its role. It returns a function of the list of inputs, and either None or an
    object for the cache whose `load()` gives that function again.
    """
    results: list[Compiled] = []
    attributes, mutated = [*attributes_of(graph).values()], list[int]()
    create_state = aot_autograd.create_aot_state
    # The compilers outlive this call, and must not hold on to its tensors.
    input_count = len(attributes) + len(example_inputs)

    # From torch 2.16 on, a collective's AsyncCollectiveTensor is traced as a plain tensor, and only AOTAutograd's own
    # wrapper waits for it. So that wrapper must stay, and a cached one that was made for a plain tensor will not do.
    takes_subclass = any(map(is_traceable_wrapper_subclass, example_inputs))
    if takes_subclass and store and store.key:
        store = None

    def compile_as(role: str, module: fx.GraphModule, _: Sequence[Any]) -> Compiled:
        if role == "backward":
            _mark_donated(module)
        results.append(Compiled(*compiler(module, role), role, mutated))
        if role == "inference" and not takes_subclass:
            results[-1].bare_mutations = _bare_mutations(module, input_count)
        return results[-1]

    def noting_mutations(*args: Any, **kwargs: Any) -> Any:
        state = create_state(*args, **kwargs)
        mutated[:] = [n for n, facts in enumerate(state.fw_metadata.input_info) if facts.mutates_data]
        return state

    roles = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "inference"}
    for keyword, role in roles.items():
        settings[keyword] = SerializableAOTDispatchCompiler(Compiled, functools.partial(compile_as, role))
    config: dict[str, Any] = {
        "guess_tangent_strides_as_outputs": True,  # else gradients that arrive transposed are copied first
        "force_non_lazy_backward_lowering": True,  # its kernels then build while the forward pass runs
        "donated_buffer": True,
        "bundled_autograd_cache": True,
        "enable_autograd_cache": store is not None and (torch._functorch.config.enable_autograd_cache or not store.key),
        "enable_remote_autograd_cache": False,
        "autograd_cache_allow_custom_autograd_functions": True,  # our key covers both of their graphs
    }
    if torch._functorch.config.backward_pass_autocast == "same_as_forward":
        config["backward_pass_autocast"] = "off"  # as in eager, where `backward()` is called outside autocast

    def run(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with (
            torch._functorch.config.patch(config),
            caching_in(store, results) if store else contextlib.nullcontext(),
            mock.patch.object(aot_autograd, "create_aot_state", noting_mutations),
            mock.patch.object(MemoryFormatMeta, "from_tensor", staticmethod(_tangent_layout)),
            mock.patch.object(InvokeSubgraphAutogradOp, "apply", staticmethod(_call_region)),
            tracing_every_collective(),
        ):
            wrapped = aot_module_simplified(graph, inputs, keep_inference_input_mutations=True, **settings)
        if any(result.takes_none for result in results):
            return _passing_none(wrapped)
        is_bare = len(results) == 1 and results[0].bare_mutations is not None and not is_nested
        return _unwrapped(results[0], attributes) if is_bare else wrapped

    counters["aot_autograd"]["total"] += 1  # DDP's graph splitter reads it to tell that the first call is fake
    is_nested = any(isinstance(example, list | tuple | dict) for example in example_inputs)
    if is_nested:  # only compiled autograd passes lists
        return flatten_graph_inputs(graph, example_inputs, run), ()
    return run(graph, example_inputs), results[0].mutated if results else ()


def input_views(output: fx.Node) -> set[int]:
    """The positions of the outputs that are views of an input. AOTAutograd makes those again from the input."""
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    return {
        position
        for position, description in enumerate(output.meta.get("desc") or ())
        if facts
        and type(description).__name__ == "PlainAOTOutput"
        and facts.output_info[description.idx].output_type.name in ("alias_of_input", "is_input")
    }


def input_position(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph this input of an ATen graph is."""
    description = placeholder.meta.get("desc")
    return description.idx if type(description).__name__ == "PlainAOTInput" else None


def trained_inputs(joint: fx.Graph) -> set[fx.Node]:
    """Those for which the joint graph returns a gradient."""
    output = joint.output_node()
    described = zip(output.args[0], output.meta.get("desc", ()))
    sources = [getattr(description, "grad_of", None) for result, description in described if result is not None]
    return {node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc", ()) in sources}


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    """The inputs that are gradients of the forward pass's results."""
    return [node for node in graph.find_nodes(op="placeholder") if partitioners._is_tangent(node)]


def has_plain_inputs() -> bool:
    """False if the function that is being traced takes or returns a tensor subclass."""
    facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    layouts = (
        (*facts.subclass_inp_meta, *facts.subclass_fw_graph_out_meta, *facts.subclass_tangent_meta) if facts else ()
    )
    return bool(facts) and all(isinstance(layout, PlainTensorMeta) for layout in layouts)


def min_cut_partition(
    joint: fx.GraphModule,
    inputs: Sequence[Any],
    choose_saved: Callable[[fx.Graph, set[fx.Node], set[fx.Node], set[fx.Node]], list[fx.Node]],
    mend: Callable[[list[fx.Node], set[fx.Node], set[fx.Node]], list[fx.Node]],
    **settings: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's partitioner, with our choice of what to save, unless the user has set a memory budget.

    `choose_saved` gets the graph, the forward's nodes, those that depend on a gradient, and the backward's results.
    Under a budget, `mend` gets PyTorch's choice, the forward's nodes and the backward's, and corrects the choice.
    """
    stock = partitioners.choose_saved_values_set

    def choose(graph: fx.Graph, facts: Any, memory_budget: float = 1) -> list[fx.Node]:
        if memory_budget != 1:
            saved = stock(graph, facts, memory_budget=memory_budget)
            return mend(saved, set(facts.required_fw_nodes), set(facts.required_bw_nodes))
        return choose_saved(
            graph, set(facts.required_fw_nodes), set(facts.tangents_closure), set(facts.required_bw_nodes)
        )

    with (
        mock.patch.object(partitioners, "choose_saved_values_set", choose),
        torch._functorch.config.patch(cse=False),  # our own pass has run, and this one would import Inductor
        partitioning_around_collectives(joint.graph),
    ):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)
