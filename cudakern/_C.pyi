from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

class Refusal(ValueError): ...

class Tensor:
    def __init__(
        self,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int],
        alignment: int,
        written: bool,
    ) -> None: ...

class Problem:
    def __init__(self, tensors: Sequence[Tensor | None], options: Mapping[str, float]) -> None: ...

class Device:
    name: str
    capability: int
    sm_count: int
    shared_bytes_per_block: int
    l2_bytes: int
    bytes_per_second: int
    def __init__(
        self,
        name: str,
        capability: int,
        sm_count: int,
        shared_bytes_per_block: int,
        l2_bytes: int,
        bytes_per_second: int,
        ordinal: int,
    ) -> None: ...

class Variant:
    name: str
    op: str
    architecture: str
    dtypes: list[str]
    tile: list[int]
    schedule: str
    stages: int
    shared_bytes: int
    built: bool

class Candidate:
    variant: str
    arguments: dict[str, int]
    microseconds: float
    def __init__(self, variant: str, arguments: Mapping[str, int], microseconds: float) -> None: ...

class Plan:
    workspace_bytes: int
    output_bytes: int
    def __init__(
        self,
        variant: str,
        problem: Problem,
        device: Device,
        arguments: Mapping[str, int],
        delegate: Callable[[str, Problem], Plan] | None = None,
    ) -> None: ...
    def run(self, tensors: Sequence[int], workspace: int, stream: int, /) -> None: ...

SCALARS_SLOT: int
FIRST_SLOT: int

class Hooks:
    def __init__(
        self,
        compat: object,
        exchange_device: Callable[[int], int],
        restore_device: Callable[[int], int],
        current_stream: Callable[[int], int],
        workspace_stream: Callable[[], int],
        before_launch: Callable[[Any, list[int], Any], None],
        listeners: list[Any],
        /,
    ) -> None: ...

class Allocation:
    def __init__(
        self,
        size: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: object,
        shape: Sequence[int] | None,
        /,
    ) -> None: ...

class Placement:
    def __init__(
        self, slot: int, first_slot: int, misalignment: int, bytes: int, is_out: bool, /
    ) -> None: ...

class Launch:
    def __init__(
        self,
        prepared: object,
        plan: Plan | None,
        outputs: Sequence[tuple[int, Allocation]],
        workspace: Allocation | None,
        sources: Sequence[tuple[int, int]],
        results: Sequence[int],
        is_counted: bool,
        /,
    ) -> None: ...

class Invocation:
    def __init__(
        self,
        function: Callable[..., object],
        arguments: tuple[object, ...],
        keywords: dict[str, object],
        tensors: Sequence[tuple[int, int]],
        named_tensors: Sequence[tuple[str, int]],
        results: Sequence[int],
        /,
    ) -> None: ...

class Step:
    def __init__(self, work: Launch | Invocation, spent: Sequence[int], /) -> None: ...

class CallPlan:
    keys: frozenset[Any]
    def __init__(
        self,
        hooks: Hooks,
        ordinal: int,
        global_state: Sequence[tuple[Callable[[], object], object]],
        check: Callable[..., bool],
        placements: Sequence[Placement],
        out: int,
        count: int,
        requires_grad: bool,
        steps: Sequence[Step],
        results: Sequence[int],
        gives_tuple: bool,
        keys: frozenset[Any],
        /,
    ) -> None: ...
    def run(
        self, tensors: tuple[Any, ...], scalars: object = None, allocate_result: object = None, /
    ) -> Any: ...

class ModuleReader:
    def __init__(
        self,
        classes: Mapping[type, object],
        functions: tuple[object, ...],
        attributes: Mapping[str, int],
        partial: type,
        /,
    ) -> None: ...
    def read(
        self, root: object, pins: object, names: frozenset[str] | None, found: list[Any], /
    ) -> Hashable | None: ...

def signature(
    types: tuple[type, ...],
    name: Hashable,
    arguments: tuple[Any, ...],
    count: int,
    extra: list[Any] | None,
    /,
) -> Hashable: ...
def run_cached(
    cache: Mapping[Any, tuple[CallPlan, ...]],
    types: tuple[type, ...],
    name: Hashable,
    arguments: tuple[Any, ...],
    count: int,
    extra: list[Any] | None,
    scalars: object,
    allocate_result: object,
    is_grad_enabled: bool,
    /,
) -> Any: ...

class Stopwatch:
    scratch_bytes: int
    def __init__(
        self, problem: Problem, device: Device, plans: Sequence[Plan], random_inputs: bool
    ) -> None: ...
    def load(self, tensors: Sequence[int], scratch: int, stream: int, /) -> None: ...
    def time(self, plans: Sequence[Plan], launches: int, /) -> list[float]: ...

class Effort:
    candidates: int
    per_variant: int
    margin: float
    rounds: int
    seconds: float
    calls: int

class Counts: ...

EFFORTS: dict[str, Effort]

def build_record() -> str: ...
def variants() -> list[Variant]: ...
def traits(op: str, problem: Problem, /) -> dict[str, int | str]: ...
def rank(op: str, problem: Problem, device: Device, /) -> list[Candidate]: ...
def estimate(
    variant: str, problem: Problem, device: Device, arguments: Mapping[str, int], /
) -> float: ...
def refusals(op: str, problem: Problem, device: Device, /) -> dict[str, str]: ...
def shortlist(ranking: Sequence[Candidate], effort: Effort, /) -> list[int]: ...
def launches_per_trial(microseconds: float, /) -> int: ...
def successive_halving(
    count: int,
    effort: Effort,
    timer: Callable[[list[int], int], Sequence[float]],
    clock: Callable[[], float],
    limit: float = ...,
) -> int: ...
def counts(
    variant: str, problem: Problem, device: Device, arguments: Mapping[str, int], /
) -> Counts | None: ...
def prices(variant: str, /) -> dict[str, float] | None: ...
def price(counts: Sequence[Counts], prices: dict[str, float], /) -> list[float]: ...
def query_device(ordinal: int, /) -> Device: ...
def device_properties(ordinal: int, /) -> dict[str, int]: ...
def stream_sm_count(ordinal: int, stream: int, /) -> int | None: ...
