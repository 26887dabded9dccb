"""Puts a recorded launch before SentryWard, which proves things about a kernel's PTX."""

import json
import re
import struct
import textwrap

import sentryward
from recording import SPACING, TYPES, Tensor


def describe_map(case, recorded, offset):
    # What make_tensor_map() asks for: 16-bit values, the 128-byte swizzle, and zeros past an edge.
    assert [recorded[key] for key in ("type", "interleave", "swizzle", "fill")] == [1, 0, 3, 0]
    index, start = divmod(recorded["address"], SPACING)
    name = list(case.tensors)[index - 1]
    return {
        "parameter": 0,
        "offset": offset,
        "object": name,
        "base_byte_offset": start,
        "element_type": TYPES[case.tensors[name].dtype][2],
        "global_shape": recorded["sizes"],
        "global_strides_bytes": recorded["strides"],
        "box_shape": recorded["box"],
        "element_strides": recorded["steps"],
        "swizzle": "128B",
        "interleave": "none",
        "oob_fill": "zero",
    }


def with_float_parameters(ptx, launch):
    """The verifier takes floats in the parameter for unknowns, so their loads become constants."""

    def constant(load):
        (bits,) = struct.unpack_from("<I", bytes(launch["parameter"]), int(load[2]))
        return f"mov.f32 {load[1]}, 0f{bits:08X};"

    return re.sub(r"ld\.param\.f32\s+(%\w+), \[\S+\+(\d+)\];", constant, ptx)


def with_shuffles_for_votes(ptx):
    """The verifier cannot take the value of a ballot or an `any`, so shuffles gather their bits."""

    def shuffles(vote):
        kind, result, predicate, members = vote.groups()
        steps = [
            f"shfl.sync.bfly.b32 other, bits, {distance}, 31, {members}; or.b32 bits, bits, other;"
            for distance in (1, 2, 4, 8, 16)
        ]
        last = f"mov.b32 {result}, bits;" if kind == "ballot" else f"setp.ne.b32 {result}, bits, 0;"
        own = (
            f"mov.u32 other, %laneid; selp.b32 bits, 1, 0, {predicate}; shl.b32 bits, bits, other;"
        )
        return "\n".join(["{", ".reg .b32 bits, other;", own, *steps, last, "}"])

    return re.sub(r"vote\.sync\.(ballot|any)\.\w+\s+(%\w+), (%\w+), (\S+);", shuffles, ptx)


def decide_branches(ptx, votes):
    """A softmax branches on its data, so the verifier is told which way.

    Every vote of a warp comes out as `votes`, and every row has seen a key.
    """
    values = dict.fromkeys(re.findall(r"vote\.sync\.all\.pred\s+(%p\d+)", ptx), votes)
    values |= dict.fromkeys(re.findall(r"setp\.eq\.f32\s+(%p\d+), \S+, 0f0+;", ptx), False)
    branches = (re.match(r"\s*@(!?)(%p\d+) bra", line) for line in ptx.splitlines())
    return [
        {"line": number, "taken": values[branch[2]] != bool(branch[1])}
        for number, branch in enumerate(branches, 1)
        if branch and branch[2] in values
    ]


def describe_launch(case, maps, launch, ptx):
    """The verifier's input: the launch, and what each part of the parameter holds."""
    parameter = bytes(launch["parameter"])
    maps_at = {parameter.index(each["map"].encode()): each for each in maps}
    names_by_address = {case.address(name): name for name in case.tensors}
    parts = {"arguments": [], "declarations": [], "shape_arrays": []}
    for offset in range(0, len(parameter), 8):
        place = {"parameter": 0, "offset": offset}
        (word,) = struct.unpack_from("<Q", parameter, offset)
        name = names_by_address.get(word)
        if any(0 <= offset - start < 128 for start in maps_at):
            continue
        if name is None:
            parts["arguments"].append(place | {"type": "u64", "value": word})
            continue
        parts["declarations"].append(place | {"type": "pointer", "object": name})
        if values := case.tensors[name].values:
            parts["shape_arrays"].append(place | {"shapes": [[value] for value in values]})
    return parts | {
        "schema": "spverify.kernel-input/v1",
        "entry": launch["kernel"],
        "launch": {
            "grid_dim": [launch["grid"], 1, 1],
            "block_dim": [launch["threads"], 1, 1],
            "cluster_dim": [launch["cluster"], 1, 1],
            "dynamic_shared_bytes": launch["shared_bytes"],
        },
        "branch_decisions": decide_branches(ptx, case.votes),
        "tma_descriptors": [describe_map(case, each, offset) for offset, each in maps_at.items()],
    }


def describe_reference(case):
    """The reference's source, and how its tensors correspond to the kernel's."""

    def allocation(name):
        return f"6:global{len(name)}:{name}"

    def dense(tensor):
        return Tensor(tensor.dtype, tensor.shape).byte_strides

    def side(strides_of):
        layouts = {
            allocation(name): {
                "source_offset": 0,
                "target_offset": 0,
                "element_bytes": tensor.bytes,
                "shape": tensor.shape,
                "source_strides_bytes": strides_of(tensor),
                "target_strides_bytes": dense(tensor),
            }
            for name, tensor in inputs.items()
        }
        names = {allocation(name): name for name in inputs}
        return {"allocations": names, "parameters": {}, "layouts": layouts}

    out = case.tensors["out"]
    inputs = {name: t for name, t in case.tensors.items() if t is not out}
    arguments = [
        {"name": n, "allocation": allocation(n), "dtype": t.dtype} for n, t in inputs.items()
    ]
    binding = {
        "schema": "spverify.equivalence-mapping.v1",
        "left_inputs": side(dense),
        "right_inputs": side(lambda tensor: tensor.byte_strides),
        "output_value_semantics": "ideal_real",
        "outputs": {
            "kind": "dense_tensor",
            "left_allocation": allocation("out"),
            "right_allocation": allocation("out"),
            "left_offset": 0,
            "right_offset": 0,
            "element_bytes": out.bytes,
            "shape": out.shape,
            "left_strides_bytes": dense(out),
            "right_strides_bytes": out.byte_strides,
        },
        "reference": {"arguments": arguments},
    }
    body = textwrap.indent(f"import torch\n{textwrap.dedent(case.reference)}", "    ")
    return f"def reference({', '.join(inputs)}):\n{body}\n", binding


def verify(case, maps, launch, ptx, folder):
    """The verifier's report. Its files stay in the folder, to be read if a test fails."""
    ptx = with_shuffles_for_votes(with_float_parameters(ptx, launch))
    launch_input = describe_launch(case, maps, launch, ptx)
    files = {"kernel.ptx": ptx, "input.json": json.dumps(launch_input, indent=1)}
    if case.reference:
        source, binding = describe_reference(case)
        files |= {"reference.py": source, "reference_binding.json": json.dumps(binding, indent=1)}
    for name, text in files.items():
        (folder / name).write_text(text)
    report = sentryward.verify(
        folder / "kernel.ptx",
        input=folder / "input.json",
        reference=folder / "reference.py" if case.reference else None,
        timeout_seconds=3600,  # A verdict must not depend on how fast the machine is.
    )
    (folder / "output.json").write_text(json.dumps(report, indent=1))
    return report
