"""Records Triton's launches in place of running them, and compiles each variant that they asked for."""

import re
import subprocess
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime import driver
from triton.runtime.jit import JITFunction, create_function_from_signature

from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import FakeCard
from kvrelay.benchmarks.gpu_dry_run.fake_card.internals import pack_arguments, without_function_modes
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import is_pinned, tensors_in

_LARGEST_GRID = 2**31 - 1, 65535, 65535
_TENSOR_MEMORY_COLUMNS = 512  # Of sm_100.
_HARMLESS_SPILL_BYTES = 8  # Outside every loop, two registers are stored and loaded once a program.


@dataclass(frozen=True, slots=True)
class Build:
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


class Launches:
    def __init__(self, card: FakeCard, ledger: Ledger) -> None:
        self._card = card
        self._ledger = ledger
        self._target = GPUTarget("cuda", card.arch, 32)
        self._backend = make_backend(self._target)
        self._binders: dict[int, Any] = {}
        self._variants: dict[Hashable, tuple[Any, Any]] = {}  # Each one's source and options.

    @contextmanager
    def recording(self) -> Iterator[None]:
        driver.set_active(SimpleNamespace(get_current_target=lambda: self._target))
        try:
            with mock.patch.object(JITFunction, "run", lambda *args, **kwargs: self._launch(*args, **kwargs)):
                yield
        finally:
            driver.set_active(None)  # `reset_active` would look for a GPU.

    def compile(self, hot: set[Hashable]) -> list[Build]:
        """Tells the ledger of each variant that does not compile or fit, and of each `hot` one that spills."""
        ledger, card, builds = self._ledger, self._card, []
        for key, (source, options) in self._variants.items():
            name = _describe(source, options)
            try:
                with redirect_stdout(StringIO()):  # Triton prints all of the PTX that ptxas refuses.
                    kernel = triton.compile(source, self._target, options.__dict__)
            except Exception as error:
                ledger.fault("compile", f"{name} does not compile: {_innermost(error)!s:.1000}")
                continue
            build = Build(source.name, kernel.metadata.shared, *_registers_and_spills(kernel, card.arch))
            if build.shared_bytes > (room := card.shared_memory_per_block_optin):
                ledger.fault("fit", f"{name} needs {build.shared_bytes:,} bytes of shared memory, of {room:,}")
            if (columns := getattr(kernel.metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
                ledger.fault("fit", f"{name} needs {columns} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}")
            if build.spilled_bytes and key in hot:
                ledger.fault("spill", f"{name} spills {build.spilled_bytes} bytes a thread")
            builds.append(build)
        return builds

    def _launch(self, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        """Triton's own binder says which variant the arguments select, by their values and alignment too."""
        ledger = self._ledger
        if (binder := self._binders.get(id(function))) is None:
            binder = create_function_from_signature(function.signature, function.params, self._backend)
            self._binders[id(function)] = binder
        with without_function_modes():  # The tensors are seen as they are: those on the card are `meta`.
            bound, specialisation, options = binder(*args, **kwargs)
            if (key := (id(function), tuple(specialisation), tuple(options.items()))) not in self._variants:
                parsed, *parts = pack_arguments(function, self._backend, kwargs, bound, specialisation, options)
                self._variants[key] = ASTSource(function, *parts), parsed
                if ledger.serving:
                    ledger.fault_here("late compile", f"A request waits for {_describe(*self._variants[key])}")
            if warmup:
                return
            sizes = grid(bound) if callable(grid) else grid
            if any(size > most for size, most in zip(sizes, _LARGEST_GRID, strict=False)):
                ledger.fault_here("fit", f"The grid {tuple(sizes)} is too large")
            tensors = list(tensors_in(bound.values()))
            if not all(tensor.is_meta or is_pinned(tensor) for tensor in tensors):
                ledger.fault_here("devices", f"{function.__name__} is given a tensor on the host")
            if prod(sizes):
                ledger.launch(tensor for tensor in tensors if tensor.is_meta)
                ledger.cost.variants.add(key)
                ledger.triton_launches += 1


def _describe(source: Any, options: Any) -> str:
    names = source.fn.arg_names
    constants = [f"{names[path[0]]}={value}" for path, value in source.constants.items()]
    types = dict.fromkeys(kind for kind in source.signature.values() if str(kind).startswith("*"))
    settings = f"{options.num_warps} warps, {options.num_stages} stages"
    return f"{source.name}({', '.join([*map(str, types), *constants])}; {settings})"


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.__cause__) if error.__cause__ else error


def _registers_and_spills(kernel: Any, arch: int) -> tuple[int, int]:
    """A stack is not always a spill: sines have one. Only ptxas can tell, and it is slow, so it is asked second."""
    with tempfile.TemporaryDirectory() as folder:
        cubin, ptx = Path(folder, "kernel.cubin"), Path(folder, "kernel.ptx")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
        registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
        if not stack:
            return registers, 0
        ptx.write_text(kernel.asm["ptx"])
        target = re.findall(r"\.target (\w+)", kernel.asm["ptx"])[0]
        log = _output(get_ptxas(arch).path, "-v", f"--gpu-name={target}", ptx, "-o", cubin)
        spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        if 0 < spilled <= _HARMLESS_SPILL_BYTES:
            return registers, spilled * uses_stack_in_a_loop(_output(triton.knobs.nvidia.nvdisasm.path, "-c", cubin))
        return registers, spilled


def uses_stack_in_a_loop(assembly: str) -> bool:
    """A loop is all that lies between a label and a later branch to it."""
    for branch in re.finditer(r"BRA\b.*\((\.L\w+)\)", assembly):
        label = assembly.index(f"{branch[1]}:")
        if re.search(r"\b(STL|LDL)\b", assembly[label : branch.start()]):
            return True
    return False


def _output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
