"""Registers a function as a PyTorch operator, and calls it directly unless the call requires the dispatcher.

The dispatcher's round trip through Python costs more than a small layer's kernel. Compilers, exporters, fake tensors
and the profiler need it; an ordinary eager call does not.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastvar.ops.core import dry_run


def custom_op(name: str, *, mutates_args: Sequence[str]) -> Callable[[Callable[..., Any]], Any]:
    """A replacement for `torch.library.custom_op`, whose first call takes seconds to import the compiler.

    The operator `name` modifies the parameters `mutates_args`. Arguments are positional, and the first is a tensor or
    a list of tensors. A dry run calls the fake function.
    """

    def register_operator(implementation: Callable[..., Any]) -> Any:
        allocate_outputs, thread_state = implementation, dry_run.state

        def run_function(*arguments: Any) -> Any:
            return (implementation if thread_state.calls is None else allocate_outputs)(*arguments)

        schema = torch.library.infer_schema(implementation, mutates_args=mutates_args)
        torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(name, "default", run_function)
        operator = getattr(torch.ops.fastvar, name.removeprefix("fastvar::")).default
        run_with_autograd: Callable[..., Any] = operator

        def call_operator(*arguments: Any) -> Any:
            if torch.compiler.is_compiling() or _requires_dispatcher(arguments[0]):
                return operator(*arguments)
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
                return run_with_autograd(*arguments)
            return run_function(*arguments)

        def register_autograd(backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
            nonlocal run_with_autograd
            torch.library.register_autograd(name, backward, setup_context=setup_context)
            run_with_autograd = _create_autograd_function(operator, run_function, backward, setup_context)

        def register_fake(fake: Callable[..., Any]) -> Callable[..., Any]:
            nonlocal allocate_outputs
            allocate_outputs = fake
            return torch.library.register_fake(name, fake)

        call_operator.register_fake = register_fake  # type: ignore[attr-defined]
        call_operator.register_autograd = register_autograd  # type: ignore[attr-defined]
        return call_operator

    return register_operator


def _requires_dispatcher(first_argument: Tensor | list[Tensor]) -> bool:
    x = first_argument[0] if isinstance(first_argument, list) else first_argument
    return bool(
        type(x) not in (Tensor, nn.Parameter)
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


def _create_autograd_function(
    operator: Any,
    run_function: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None] | None,
) -> Callable[..., Any]:
    """Wrap `run_function` for autograd, which ignores tensors in lists, so those are appended to the arguments."""
    schema = operator._schema
    list_indices = [index for index, argument in enumerate(schema.arguments) if str(argument.type) == "List[Tensor]"]
    returns_list = str(schema.returns[0].type) == "List[Tensor]"

    def forward(ctx: Any, *flat_arguments: Any) -> Any:
        arguments = flat_arguments[: len(schema.arguments)] if list_indices else flat_arguments
        output = run_function(*arguments)
        if setup_context is not None:
            setup_context(ctx, arguments, output)
        return tuple(output) if returns_list else output

    def backward_with_lists(ctx: Any, *gradients: Tensor) -> tuple:
        results = list(backward(ctx, list(gradients)) if returns_list else backward(ctx, *gradients))
        for index in list_indices:
            results += results[index]
            results[index] = None
        return tuple(results)

    methods = {"forward": forward, "backward": backward_with_lists if list_indices or returns_list else backward}
    function_class: Any = type(
        operator._opname, (torch.autograd.Function,), {name: staticmethod(method) for name, method in methods.items()}
    )

    def apply(*arguments: Any) -> Any:
        output = function_class.apply(*arguments, *[tensor for index in list_indices for tensor in arguments[index]])
        return list(output) if returns_list else output

    return apply
