"""Reads `cuobjdump -sass` output into kernels, and finds their loops."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import networkx

WGMMA_OPCODES = frozenset({"HGMMA", "QGMMA", "IGMMA"})
MATRIX_OPCODES = WGMMA_OPCODES | {"HMMA", "UTCHMMA"}

_ARCHITECTURE = re.compile(r"\s*code for (sm_\w+)")
_FUNCTION = re.compile(r"\s*Function : (\S+)")
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z0-9_]+)(\S*)\s*([^;]*);")


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    """Without its modifiers: LDL for LDL.LU.64."""
    modifiers: str
    operands: str
    predicated: bool

    @property
    def target(self) -> int | None:
        return int(self.operands.split(",")[-1], 16) if self.opcode == "BRA" else None

    @property
    def falls_through(self) -> bool:
        if self.predicated or self.opcode not in ("BRA", "BRX", "EXIT", "RET", "BPT"):
            return True
        # A branch may also take its condition as a first operand.
        return self.opcode == "BRA" and "," in self.operands


@dataclass
class Kernel:
    name: str
    architecture: str
    instructions: list[Instruction] = field(default_factory=list)


def parse(listing: str) -> list[Kernel]:
    kernels: list[Kernel] = []
    architecture = ""
    for line in listing.splitlines():
        if match := _INSTRUCTION.match(line):
            address, predicate, opcode, modifiers, operands = match.groups()
            kernels[-1].instructions.append(
                Instruction(int(address, 16), opcode, modifiers, operands.strip(), bool(predicate))
            )
        elif match := _FUNCTION.match(line):
            kernels.append(Kernel(match[1], architecture))
        elif match := _ARCHITECTURE.match(line):
            architecture = match[1]
    return kernels


def main_loops(kernel: Kernel) -> list[list[Instruction]]:
    """The innermost loops that multiply matrices.

    A backward branch is not enough to mark a loop: ptxas moves a barrier's retry to the end of the
    kernel, and jumps back from there. So loops are the cycles of the control-flow graph.
    """
    at = {instruction.address: instruction for instruction in kernel.instructions}
    matrix = {address for address in at if at[address].opcode in MATRIX_OPCODES}
    if not matrix:
        return []
    graph = _control_flow(kernel.instructions)

    def innermost(region: networkx.DiGraph) -> Iterator[set[int]]:
        for loop in networkx.strongly_connected_components(region):
            if len(loop) > 1 and loop & matrix:
                entries = [node for node in loop if not loop.issuperset(graph.predecessors(node))]
                body = region.subgraph(loop - {min(entries or loop)}).copy()
                yield from list(innermost(body)) or [loop]

    return [[at[address] for address in sorted(loop)] for loop in innermost(graph)]


def _control_flow(instructions: list[Instruction]) -> networkx.DiGraph:
    graph = networkx.DiGraph()
    graph.add_nodes_from(instruction.address for instruction in instructions)
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        if following and instruction.falls_through:
            graph.add_edge(instruction.address, following.address)
        if instruction.target is not None:
            graph.add_edge(instruction.address, instruction.target)
    # The listing lacks a switch's jump table. Its cases are the code that nothing else reaches.
    switch = None
    for instruction in instructions:
        if switch is not None and graph.in_degree(instruction.address) == 0:
            graph.add_edge(switch, instruction.address)
        if instruction.opcode == "BRX":
            switch = instruction.address
    return graph
