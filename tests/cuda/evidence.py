"""`make evidence`: what machine code and the emulator say about each tuned kernel on sm_90. None of it is a timing."""

import collections
import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjit.ops.attention import Attention, AttentionGradient
from nnjit.ops.group_norm import GroupNorm, GroupNormGradients
from nnjit.ops.layer_norm import LayerNorm, LayerNormInputGradient
from nnjit.ops.norm import BatchNorm, BatchNormInputGradient, BatchNormWeightGradients, Moments
from nnjit.ops.plumbing import Relayout
from nnjit.ops.recurrent import Recurrent, RecurrentGradient
from nnjit.ops.reduce import Reduce, SquaredNorm
from nnjit.ops.softmax import Softmax
from nnjit.ops.softmax_cross_entropy import SoftmaxCrossEntropy
from nnjit.testing import Case
from nnjit.testing.comparison import run
from tests import gpu_rig
from tests.cuda.cases import PACKED, conv_passes, floats, linear_passes, momentum_case, tiled, with_bias

CAPABILITY = 9, 0
# Of one of its multiprocessors.
REGISTERS, WARPS, BLOCKS, SHARED_BYTES, RESERVED_SHARED_BYTES = 65536, 64, 32, 228 << 10, 1 << 10
ARITHMETIC = "FFMA", "DFMA", "HMMA"


class Subject(NamedTuple):
    """The kernel of this name, over cases whose sizes fill its tiles."""

    kernel: str
    cases: Callable[[], list[Case]]
    precision: str = "full"
    side: int | str | None = None


def products(side):
    *passes, weight_gradient = linear_passes(128, 128, 256 if side == PACKED else 128)
    return [*passes, with_bias(weight_gradient)]


def attention(op_type):
    return [Case(op_type(0.2, False), [floats(1, 1, 64, 64)] * (3 + (op_type is AttentionGradient)))]


def lstm(backward):
    shapes = (2, 3, 32), (512, 32), (512, 128), (512,), (512,), (2, 128), (2, 128)
    op, arrays = Recurrent("lstm"), [floats(*shape) / 8 for shape in shapes]
    outputs = [np.float32(each) for each in op.reference(*arrays)]
    return [Case(RecurrentGradient("lstm"), [arrays[2], *outputs]) if backward else Case(op, arrays)]


def norm(op, images, vectors, shape=(8, 64, 8, 8), features=64):
    return lambda: [Case(op, [floats(*shape)] * images + [floats(features) ** 2] * vectors)]


def depthwise():
    return conv_passes(2, 64, 64, (8, 8), 3, padding=1, groups=64)


ROWS = (16, 512)
SUBJECTS = {
    **{
        f"product, {side}, {precision}": Subject(
            "packed_product" if side == PACKED else "matrix_product", lambda side=side: products(side), precision, side
        )
        for side in (32, 64, 128, PACKED)
        for precision in ("full", "tf32", "bf16")
    },
    "product, 64, convolution": Subject(
        "matrix_product", lambda: conv_passes(1, 64, 64, (8, 8), 3, padding=1), side=64
    ),
    **{
        f"packing, {precision}": Subject("pack", lambda: products(PACKED), precision, PACKED)
        for precision in ("full", "tf32", "bf16")
    },
    "product, float64": Subject(
        "float64_product", lambda: linear_passes(64, 64, 64, lambda *shape: np.float64(floats(*shape)))
    ),
    "depthwise convolution": Subject("filter_channels", lambda: depthwise()[:2]),
    "depthwise weight gradient": Subject("correlate_channels", lambda: depthwise()[2:]),
    "attention": Subject("attend", lambda: attention(Attention)),
    "attention, to queries": Subject("attend_back_to_queries", lambda: attention(AttentionGradient)),
    "attention, to keys": Subject("attend_back_to_keys", lambda: attention(AttentionGradient)),
    "LSTM": Subject("recur", lambda: lstm(backward=False)),
    "LSTM, gradient": Subject("recur_back", lambda: lstm(backward=True)),
    "batch norm, moments": Subject("moments", norm(Moments(), 1, 0)),
    "batch norm": Subject("normalize", norm(BatchNorm(0.1), 1, 5)),
    "batch norm, weight gradients": Subject("weight_gradients", norm(BatchNormWeightGradients(0.1), 2, 3)),
    "batch norm, input gradient": Subject("input_gradient", norm(BatchNormInputGradient(0.1), 2, 6)),
    "layer norm": Subject("layer_norm_forward", norm(LayerNorm(0.1), 1, 2, ROWS, 512)),
    "layer norm, gradient": Subject("layer_norm_backward", norm(LayerNormInputGradient(0.1), 2, 1, ROWS, 512)),
    "group norm": Subject("group_norm_forward", norm(GroupNorm(8, 0.1), 1, 2)),
    "group norm, gradients": Subject("group_norm_backward", norm(GroupNormGradients(8, 0.1), 2, 1)),
    "softmax": Subject("softmax_by_team", lambda: [Case(Softmax(1, False), [floats(*ROWS)])]),
    "cross-entropy": Subject("cross_entropy", lambda: [Case(SoftmaxCrossEntropy(), [floats(*ROWS), np.arange(16)])]),
    "sum": Subject("sum_columns", lambda: [Case(Reduce("sum", (axis,)), [floats(512, 512)]) for axis in (0, 1)]),
    "argmax": Subject("find_maxima", lambda: [Case(Reduce("argmax", (1,)), [floats(*ROWS)])]),
    "squared norm": Subject("square_chunks", lambda: [Case(SquaredNorm(), [floats(*ROWS)])]),
    "update": Subject("update_chunks", lambda: [momentum_case(ROWS)]),
    "transpose": Subject("transpose_tiles", lambda: [Case(Relayout((1, 0)), [floats(64, 64)])]),
}


class Evidence(NamedTuple):
    registers: int
    local_bytes: int  # spills, and local arrays that did not become registers
    occupancy: float
    arithmetic: float  # as a share of the main loop
    lines: dict[str, collections.Counter]  # as `traffic.by_line` gives them

    @property
    def total(self):
        return sum(self.lines.values(), collections.Counter())

    def excess(self, kind):
        """The sectors that its loads or its stores take, over the fewest that they could."""
        return self.total[f"{kind} sectors"] / self.total[f"fewest {kind} sectors"]


def evidence_for(subject):
    from tests.gpu_rig.compile_gate import disassemble, report

    with (
        tiled(subject.side) if subject.side else contextlib.nullcontext(),
        gpu_rig.configured(compute_capability=CAPABILITY),
        gpu_rig.recording() as records,
        gpu_rig.tracing(subject.kernel) as lines,
    ):
        for case in subject.cases():
            run(case, "cuda", precision=subject.precision)
    record = next(record for record in records if record.kernel.__name__ == subject.kernel)
    built = report(record, CAPABILITY)
    share = arithmetic_share(disassemble(record, CAPABILITY))
    resident = occupancy(record.threads, built.registers, built.shared_bytes + record.shared)
    return Evidence(built.registers, built.stack_bytes, resident, share, lines)


def occupancy(threads, registers, shared_bytes):
    """The share of a multiprocessor's warps that can be resident. Each quarter gives out registers by eights."""
    warps, by_registers = -(-threads // 32), 4 * (REGISTERS // 4 // (-(-registers // 8) * 8 * 32))
    blocks = min(BLOCKS, min(WARPS, by_registers) // warps, SHARED_BYTES // (shared_bytes + RESERVED_SHARED_BYTES))
    return blocks * warps / WARPS


def arithmetic_share(sass):
    """The share of FMAs and MMAs in the main loop, which of the innermost loops has most of them."""
    lines = re.findall(r"(?m)^(\.L_x_\d+):|\*/\s+(?:@\S+ )?([A-Z]\w*)(?:.*`\((\.L_x_\d+)\))?", sass)
    labels, opcodes, targets = zip(*lines, strict=True)
    branches = [(labels.index(target), end) for end, target in enumerate(targets) if target and target in labels]
    # The rarely taken ends of a kernel branch back too, but they follow its exit.
    loops = [(start, end) for start, end in branches if start < end and "EXIT" not in opcodes[start:end]]
    innermost = [(start, end) for start, end in loops if not any(start < a and b < end for a, b in loops)]
    bodies = [list(filter(None, opcodes[start : end + 1])) for start, end in innermost]
    count, length = max(((sum(map(body.count, ARITHMETIC)), len(body)) for body in bodies), default=(0, 1))
    return count / length


def table():
    titles = "Kernel", "Registers", "Local bytes", "Occupancy", "Arithmetic", "Conflicts", "Sectors", "Loads", "Stores"
    yield f"| {' | '.join(titles)} |"
    yield "|---" * len(titles) + "|"
    for name, subject in SUBJECTS.items():
        found = evidence_for(subject)
        total = found.total
        cells = (
            name,
            found.registers,
            found.local_bytes,
            f"{found.occupancy:.0%}",
            f"{found.arithmetic:.0%}",
            f"{total['conflicts'] / total['shared requests']:.1f}" if total["shared requests"] else "",
            f"{total['load sectors'] / total['load requests']:.1f}",
            *(f"{found.excess(kind):.2f}" for kind in ("load", "store")),
        )
        yield f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    gpu_rig.install()
    for line in table():
        print(line, flush=True)
