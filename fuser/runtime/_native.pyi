from collections.abc import Callable, Sequence
from typing import Any, final

from fuser.arguments import Argument

OPCODES: dict[str, int]
DTYPES: dict[str, int]
MOST_AXES: int

# The libraries whose arrays can lie on a GPU.
TORCH: int
CUPY: int

Row = tuple[object, ...]
Function = Callable[[tuple[Any, ...], tuple[Any, ...]], None]

@final
class Variant:
    """A plan in the form that the extension runs. Only `loader.load` makes one."""

    def __new__(
        cls,
        parameters: tuple[Row, ...],
        program: Row,
        buffers: tuple[Row, ...],
        steps: tuple[Row, ...],
        results: bytes,
        most_operands: int,
        messages: tuple[Row, ...],
        failures: tuple[tuple[str, ...], ...],
        place: Row | None,
        /,
    ) -> Variant: ...
    def serves(self, inputs: Sequence[object], /) -> bool:
        """Whether the inputs match the parameters and pass the guards."""

    def picks(self, inputs: Sequence[object], /) -> list[int]:
        """The numbers of the launches whose `when` holds, for inputs that the variant serves."""

    def registers_for(self, descriptions: tuple[object, ...], /) -> bytes:
        """Every register. A tensor is described by (dtype, shape, strides, address)."""

    def link(self, steps: tuple[tuple[int, object] | Function | None, ...], /) -> None:
        """Give each launch its (address, owner of the code), and each library call its function.

        A launch that gets None can be linked later. Until then, a call that picks it is a miss.
        """

class Launcher:
    """Runs the variant that serves a call.

    If there is none, it calls `miss` with the flattened inputs and the place that the call has
    chosen, if any. That must provide one, or raise.
    If a variant raises `InputError`, `explain(error, inputs)` may reword it first.
    A call that is profiled goes to `detour(inputs, device, targets)`. If `is_watched`, so does one
    that autograd or a dispatch mode has to hear of, or whose inputs cannot be read.
    """

    def __new__(
        cls,
        miss: Callable[[tuple[object, ...], Any], None],
        explain: Callable[[Exception, Sequence[object]], None] = ...,
        detour: Callable[[Sequence[object], object, Any], list[Any]] = ...,
        is_watched: bool = False,
        /,
    ) -> Launcher: ...
    def directly(self, inputs: Sequence[object], device: object, targets: Any, /) -> list[Any]:
        """A call that takes no detour."""

    def __call__(self, inputs: Sequence[object], /, device: object = None) -> list[Any]: ...
    def fill(self, inputs: Sequence[object], targets: tuple[object, ...], /) -> list[Any]:
        """A call on torch tensors that stores each result in its target, unless that is None.

        A target overlaps no input and no other target. Its version counter may not advance.
        """

    def add(self, variant: Variant, /) -> None: ...
    def run_in(
        self, place: Row, inputs: Sequence[object], targets: tuple[object, ...] | None = None, /
    ) -> list[Any]:
        """A call on a GPU that the caller has made ready, wherever the arrays say they are."""

    def recent(self) -> Variant | None:
        """The variant that last served a call."""

@final
class Script:
    """One trace of a jitted function. Only `jit.script.Writer.finish` makes one."""

    def __new__(
        cls,
        arguments: int,
        names: tuple[str, ...],
        rows: tuple[Row, ...],
        guarding: int,
        result: int,
        rescue: Callable[..., Any] | None,
        /,
    ) -> Script: ...
    def run(self, *values: object) -> tuple[Any, ...]:
        """The result in a tuple, which is empty if a guard fails."""

class Dispatcher:
    """Runs the first script that serves a call, or else passes the call to its `_miss` method."""

    def __call__(self, *args: Any, **keywords: Any) -> Any: ...
    def _add(self, script: Script, /) -> None: ...
    def _served(self) -> int:
        """How many calls its scripts have served."""

Description = tuple[str, tuple[int, ...], tuple[int, ...], int] | Argument | None

def describe(inputs: Sequence[object], /) -> list[tuple[object, Description]]:
    """Each flattened input, with (dtype, shape, strides, address), its number, or None."""

def bind_hooks(
    adapt: Callable[[object, int], tuple[object, bool]],
    numpy_dtype: Callable[[str], object],
    select_device: Callable[[object, Sequence[object]], Row | None],
    limits: Callable[[], tuple[int, ...]],
    /,
) -> None: ...
def bind_torch(**parts: object) -> None: ...
def make_resizable(tensor: Any, /) -> Any:
    """A CPU tensor that borrows its memory, or a copy of it, whose storage torch can resize."""

def bind_cupy(array_type: type, /) -> None: ...
def forget_limits() -> None: ...
def memory_file() -> int: ...
def open_library(path: str, /) -> object: ...
def find_symbol(library: object, name: str, /) -> int: ...
def start_child(words: list[bytes], variables: list[bytes], log: bytes, /) -> tuple[int, int, int]:
    """Gives the process to wait for, the program's process group, and what `free_child` takes."""

def free_child(stack: int, /) -> None: ...
def unbound_cpus() -> int:
    """How many CPUs OpenMP has, if it has bound this thread to its first place. Otherwise 0."""

def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, best first."""

def parallel_for() -> tuple[int, int]:
    """The address of a bundle's `fuser_parallel_for` on our workers, and the most threads."""

def new_bytes(count: int, /) -> tuple[Any, int]:
    """An array of bytes, from the pool if it is large, and its address."""

def assume_cache(count: int, /) -> int:
    """Size waves for a last cache of that many bytes. Gives the size until now."""

def pooled_bytes() -> int: ...
def empty_pool() -> None: ...

# These raise `OSError` with the driver's words. A handle of the driver's is an int.

def open_gpu(driver: str, number: int, /) -> object: ...
def gpu_attribute(gpu: object, attribute: int, /) -> int: ...
def load_cubin(gpu: object, cubin: bytes, /) -> int: ...
def find_kernel(gpu: object, library: int, name: str, clustered: bool, /) -> int: ...
def capture_of(gpu: object, stream: int, /) -> tuple[int, int] | None:
    """The number and the graph of the stream's capture, if it is in one."""

def flag_end_of_graph(gpu: object, graph: int, flag: bytearray, /) -> None:
    """Have the flag's first byte set when the graph and all that was made from it are gone."""
