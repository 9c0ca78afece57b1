"""Parses the text of an HLO module, and counts what its kernels read and write."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_ARRAY_PATTERN = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_COMPUTATION_PATTERN = re.compile(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION_PATTERN = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.M)
_OPCODES_WITHOUT_KERNEL = frozenset(
    "parameter bitcast get-tuple-element tuple constant after-all opt-barrier".split()
)
_COLLECTIVE_OPCODES = frozenset(
    "all-reduce all-gather all-to-all reduce-scatter collective-permute".split()
)

ArrayType = tuple[str, str]
"""An element type and dimensions, as HLO writes them: `("bf16", "8,64")`."""


class Instruction(NamedTuple):
    """One HLO instruction."""

    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def output_bytes(self) -> int:
        return sum(map(count_bytes, find_arrays(self.shape)))

    @property
    def is_kernel(self) -> bool:
        return self.opcode not in _OPCODES_WITHOUT_KERNEL and not self.opcode.endswith("-done")

    def get_computation_name(self, attribute: str) -> str | None:
        """Returns the computation that `attribute` refers to, or None if it is absent."""
        match = re.search(rf"\b{attribute}=%([\w.-]+)", self.attributes)
        return match[1] if match else None


class Kernel(NamedTuple):
    """An instruction that launches a device kernel."""

    instruction: Instruction
    launch_count: int
    """Per call of the module: the product of the enclosing loops' trip counts."""
    moved_bytes: int
    """The bytes that one launch reads and writes."""
    convolution: Instruction | None
    """The instruction itself if it is a convolution, or the convolution fused into it."""

    @property
    def collective(self) -> str | None:
        opcode = self.instruction.opcode.removesuffix("-start")
        return opcode if opcode in _COLLECTIVE_OPCODES else None


def find_arrays(text: str) -> list[ArrayType]:
    """Returns every array type in HLO text."""
    return _ARRAY_PATTERN.findall(text)


def count_bytes(array: ArrayType) -> int:
    """Returns the size in bytes of an array type."""
    element_type, dimensions = array
    bit_count = int(re.sub(r"\D", "", element_type) or 8)
    return math.prod(int(size) for size in dimensions.split(",") if size) * bit_count // 8


class Module:
    """The computations of an HLO module."""

    def __init__(self, text: str) -> None:
        self._bodies = dict(_COMPUTATION_PATTERN.findall(text))
        self._entry_name = re.findall(r"^ENTRY %(\S+)", text, re.M)[0]

    def iter_kernels(self, name: str | None = None, launch_count: int = 1) -> Iterator[Kernel]:
        """Yields the kernels of a computation, by default the entry, and of those that it calls."""
        instructions = self._parse_computation(name or self._entry_name)
        for instruction in instructions.values():
            if instruction.opcode == "while":
                trip_count = self._get_trip_count(instruction)
                body = instruction.get_computation_name("body")
                yield from self.iter_kernels(body, launch_count * trip_count)
            elif instruction.opcode in ("call", "async-start"):
                attribute = "to_apply" if instruction.opcode == "call" else "calls"
                callee = instruction.get_computation_name(attribute)
                yield from self.iter_kernels(callee, launch_count)
            elif instruction.is_kernel:
                moved_bytes = self._count_moved_bytes(instruction, instructions)
                convolution = self._find_convolution(instruction)
                yield Kernel(instruction, launch_count, moved_bytes, convolution)

    def _parse_computation(self, name: str) -> dict[str, Instruction]:
        matches = _INSTRUCTION_PATTERN.findall(self._bodies[name])
        instructions = {
            name: Instruction(name, shape, opcode, re.findall(r"%([^\s,]+)", operands), attributes)
            for name, shape, opcode, operands, attributes in matches
        }
        for done in list(instructions.values()):
            if not done.opcode.endswith("-done"):
                continue
            start = instructions[done.operands[0]]  # Its own shape lists its operands too.
            instructions[start.name] = start._replace(shape=done.shape)
        return instructions

    def _find_convolution(self, kernel: Instruction) -> Instruction | None:
        if kernel.opcode == "fusion":
            fused = self._parse_computation(kernel.get_computation_name("calls")).values()
            return next(filter(None, map(self._find_convolution, fused)), None)
        return kernel if "dim_labels=" in kernel.attributes else None

    def _get_trip_count(self, loop: Instruction) -> int:
        if match := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(match[1])
        condition = self._bodies[loop.get_computation_name("condition")]
        (trip_count,) = re.findall(r"s32\[\] constant\((\d+)\)", condition)
        return int(trip_count)

    def _count_moved_bytes(self, kernel: Instruction, scope: dict[str, Instruction]) -> int:
        """Sums all operands and results. For a sliced loop buffer, only the slice counts."""
        moved_bytes = kernel.output_bytes
        for operand in kernel.operands:
            name, _, tuple_index = operand.partition("#")
            arrays = find_arrays(scope[name].shape)
            moved_bytes += sum(
                map(count_bytes, [arrays[int(tuple_index)]] if tuple_index else arrays)
            )
        if not kernel.opcode.startswith("fusion"):
            return moved_bytes
        fused = self._parse_computation(kernel.get_computation_name("calls"))
        buffers = {}
        for instruction in fused.values():
            if instruction.opcode in ("dynamic-slice", "dynamic-update-slice"):
                buffer = fused[instruction.operands[0]]
                while buffer.opcode == "bitcast":
                    buffer = fused[buffer.operands[0]]
                if buffer.opcode == "parameter":
                    buffers[buffer.name] = buffer.output_bytes
                    if instruction.opcode == "dynamic-slice":
                        moved_bytes += instruction.output_bytes
                    else:  # In place.
                        update = fused[instruction.operands[1]]
                        moved_bytes += update.output_bytes - buffer.output_bytes
        moved_bytes -= sum(buffers.values())
        return moved_bytes
