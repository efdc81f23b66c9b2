"""A request as the operands and the attribute of a start op."""

from collections.abc import Callable

from kps.collectives.backend import Spec
from kps.collectives.request import Request, Tensor
from kps.engine.library import DTYPES, OPAQUE, THIS_HOST


def operands(request: Request) -> list[Tensor]:
    return [*request.tensors] if request.count is None else [*request.tensors, request.count]


def text(request: Request, spec_of: Callable[[Tensor], Spec]) -> str:
    """The text that Spec in csrc/shim.h reads."""
    specs = list(map(spec_of, request.tensors))
    dtype = 0 if request.op in OPAQUE else DTYPES[specs[-1].dtype]
    numbers = (int(request.op), dtype, request.priority, request.argument, int(request.rehearsal))
    group, owned = request.group.native, request.owned
    lines = [
        request.name,
        request.title,
        _words(
            *numbers,
            int(request.count is not None),
            int(request.room is not None),
            request.stream,
            request.codec.kind,
            request.codec.parameter,
            len(request.tensors),
            *([THIS_HOST] if group is None else [len(group), *group]),
            *([len(owned.spans) // 3, *owned.spans] if owned else [0]),
        ),
    ]
    for i, spec in enumerate(specs):
        shape = [-1 if n is None else n for n in (owned.shapes[i] if owned else spec.shape or ())]
        lines += [
            _words(spec.dtype, spec.itemsize, owned.own[i] if owned else 0, len(shape), *shape),
            request.labels[i].replace("\n", " ") if request.labels else "",
            request.notes[i] if request.notes else "",
        ]
    return "\n".join(lines) + "\n"


def _words(*values: object) -> str:
    return " ".join(map(str, values))
