"""Rewrites a kernel's LLVM IR for the host: what only a GPU has becomes a call into the emulator."""

import re

SPECIAL_REGISTERS = [
    *(f"{register}.{axis}" for register in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("laneid", "warpsize", "dynamic_smem_size"),
]
FIRST_OUTPUT = 16  # the place of `out` in a `Thread`, in registers
AMPERE_OPCODES = ("mma.", "cvt.rna.tf32", "cvt.rn.bf16", "cp.async")

FOR_NVVM_ONLY = re.compile(r'(?m)^(target |!nvvm|@"llvm\.used"|declare .*@"(llvm\.nvvm|check)\.).*')
SHARED_ARRAY = re.compile(
    r'(?m)^(@"_cudapy_smem\w+") = (?:external )?addrspace\(3\) global \[(\d+) x (\w+)\].* align (\d+)$'
)
GPU_CALL = re.compile(
    r"call (?P<result>\{[^}]*\}|\S+) "
    r'(?:@"llvm\.nvvm\.(?P<intrinsic>[\w.]+)"|asm +(?:sideeffect +)?"(?P<asm>[^"]*)", "[^"]*")\s*\((?P<args>.*)\)'
)
CHECK = re.compile(r'call void @"check\.(\w+) at ([^"]*)"\((.*)\)')
VECTOR_ACCESS = re.compile(r'(?m)^.* (?:load|store) <\d+ x \w+>.*\* (%"[^"]+"), align (\d+)$')
SLOT = re.compile(r'\s*(%"[^"]+") = (?:alloca|getelementptr (?:inbounds )?[{\[])')
ACCESS = re.compile(
    r".*\b(?:load|(?P<store>store)) (?:<(?P<count>\d+) x )?(?P<element>float|double|i8|i32|i64)>?[ ,]"
    r'.*\* (?P<pointer>%"[^"]+")(?:, align \d+)?$'
)

DECLARATIONS = """
@emu_registers = external global i32
@emu_thread = external global ptr
@emu_shared = external global i8
declare i32 @emu_barrier(i32, i32)
declare void @emu_access(i64, i32, i32, i32)
declare void @emu_alone(ptr)
declare void @emu_together(ptr, i32)
declare void @emu_check_allocated(i64, i64, i32)
declare void @emu_out_of_bounds(i64, i64, i32) cold noreturn
declare void @emu_misaligned(i64) cold noreturn

define internal void @emu_check_index(i64 %index, i64 %length, i32 %site) alwaysinline {
  %inside = icmp ult i64 %index, %length
  br i1 %inside, label %good, label %bad
bad:
  call void @emu_out_of_bounds(i64 %index, i64 %length, i32 %site)
  unreachable
good:
  ret void
}

define internal void @emu_check_alignment(ptr %pointer, i64 %size) alwaysinline {
  %address = ptrtoint ptr %pointer to i64
  %excess = urem i64 %address, %size
  %aligned = icmp eq i64 %excess, 0
  br i1 %aligned, label %good, label %bad
bad:
  call void @emu_misaligned(i64 %size)
  unreachable
good:
  ret void
}
"""


class Retargeted:
    """The host modules of one kernel, and what was learnt about it on the way."""

    def __init__(self, modules, traced=False):
        self._is_traced = traced
        self.sites = []  # the line of Python of each check
        self.opcodes = set()
        self._barriers = 0
        self._lay_out_shared_memory([match for text in modules for match in SHARED_ARRAY.findall(text)])
        self.modules = [self._rewrite(text) for text in modules]

    @property
    def needs_ampere(self):
        return any(opcode.startswith(AMPERE_OPCODES) for opcode in self.opcodes)

    def _lay_out_shared_memory(self, arrays):
        """Give each array the alignment that it declares and no more, since a GPU promises no more."""
        self._shared_offsets, self.static_shared, end = {}, 0, 0
        for name, length, element, alignment in arrays:
            if int(length):
                nbytes = int(length) * _bytes_of(element)
                self._shared_offsets[name] = _barely_aligned(end, int(alignment))
                end = self._shared_offsets[name] + nbytes
                self.static_shared += nbytes
        dynamic = {name: int(alignment) for name, length, _, alignment in arrays if not int(length)}
        self.dynamic_offset = _barely_aligned(end, max(dynamic.values())) if dynamic else end
        self._shared_offsets.update(dict.fromkeys(dynamic, self.dynamic_offset))

    def _rewrite(self, text):
        self._shims = {}
        text = SHARED_ARRAY.sub("", FOR_NVVM_ONLY.sub("", text))
        for name, offset in self._shared_offsets.items():
            text = text.replace(name, f"getelementptr (i8, ptr @emu_shared, i64 {offset})")
        text = re.sub(r" addrspace\(\d\)", "", text).replace("addrspacecast", "bitcast")
        text = "\n".join(self._with_accesses_logged(text)) if self._is_traced else text
        text = GPU_CALL.sub(self._gpu_call, CHECK.sub(self._check, text))
        text = VECTOR_ACCESS.sub(r"  call void @emu_check_alignment(ptr \1, i64 \2)\n\g<0>", text)
        if unknown := re.search(r"call .* asm .*", text):  # LLVM would end the process over it
            raise NotImplementedError(f"The emulator cannot read this inline PTX: {unknown[0]}")
        twins = [f"declare void @{_twin(opcode)}()" for opcode in sorted(self.opcodes)]
        return "\n".join([text, DECLARATIONS, *twins, *(shim for _, shim in self._shims.values())])

    def _with_accesses_logged(self, text):
        """Each access is put down to the line of the bounds check before it."""
        slots = set()  # of Numba's own variables
        for number, line in enumerate(text.splitlines()):
            if line.startswith("define "):
                slots.clear()
            if slot := SLOT.match(line):
                slots.add(slot[1])
            if check := CHECK.search(line):
                self.sites.append(check[2])
            site = max(len(self.sites) - 1, 0)
            if (access := ACCESS.match(line)) and access["pointer"] not in slots:
                nbytes, is_store = int(access["count"] or 1) * _bytes_of(access["element"]), int(bool(access["store"]))
                yield f"  %logged.{number} = ptrtoint ptr {access['pointer']} to i64"
                yield f"  call void @emu_access(i64 %logged.{number}, i32 {nbytes}, i32 {site}, i32 {is_store})"
            if "cp.async.cg" in line:
                for address in GPU_CALL.search(line)["args"].split(", "):
                    yield f"  call void @emu_access({address}, i32 16, i32 {site}, i32 0)"
            yield line

    def _check(self, match):
        self.sites.append(match[2])
        return f"call void @emu_check_{match[1]}({match[3]}, i32 {len(self.sites) - 1})"

    def _gpu_call(self, match):
        result, text, args = match["result"], match["intrinsic"] or match["asm"], match["args"]
        if text == "barrier0":
            self._barriers += 1
            return f"call i32 @emu_barrier(i32 {self._barriers}, i32 0)"
        self._barriers += text.startswith("barrier0")
        key = (text, self._barriers if text.startswith("barrier0") else 0)
        if key not in self._shims:
            name = f"@shim.{len(self._shims)}"
            parameters = [f"{arg.split()[0]} %a{i}" for i, arg in enumerate(args.split(", ")) if arg]
            body = "\n".join(self._shim_body(text, result, parameters))
            self._shims[key] = name, f"define internal {result} {name}({', '.join(parameters)}) {{\n{body}\n}}"
        return f"call {result} {self._shims[key][0]}({args})"

    def _shim_body(self, text, result, parameters):
        if register := re.fullmatch(r"read\.ptx\.sreg\.(.*)|mov\.u32 \$0, %(.*);", text):
            place = SPECIAL_REGISTERS.index(register[1] or register[2])
            return [f"%v = load i32, ptr getelementptr (i32, ptr @emu_registers, i64 {place})", "ret i32 %v"]
        if text.startswith("barrier0."):
            return _counting_barrier(text.removeprefix("barrier0."), self._barriers)
        opcode, _, operands = text.partition(" ")
        outputs = [] if result == "void" else result.strip("{}").split(", ")
        self.opcodes.add(opcode)
        inputs = _sources(operands, len(outputs), parameters) if operands else parameters
        return _call_twin(opcode, inputs, outputs, result)


def _bytes_of(element):
    return {"float": 4, "double": 8, "half": 2}.get(element) or int(element.removeprefix("i")) // 8


def _barely_aligned(start, alignment):
    return start + (alignment - start) % (2 * alignment)


def _twin(opcode):
    return "twin_" + re.sub(r"\W", "_", opcode.rstrip(";"))


def _sources(operands, output_count, parameters):
    """An instruction's source operands, in the order that they are written."""
    return [
        f"i32 {literal}" if literal else parameters[int(number) - output_count]
        for number, literal in re.findall(r"\$(\d+)|(\d+)", operands)
        if literal or int(number) >= output_count
    ]


def _counting_barrier(kind, barrier):
    """All hold when none fails, so `and` counts the threads whose predicate is false."""
    yield f"%counted = icmp {'eq' if kind == 'and' else 'ne'} i32 %a0, 0"
    yield "%vote = zext i1 %counted to i32"
    yield f"%count = call i32 @emu_barrier(i32 {barrier}, i32 %vote)"
    yield f"%holds = icmp {'eq' if kind == 'and' else 'ne'} i32 %count, 0"
    yield "%answer = zext i1 %holds to i32"
    yield f"ret i32 {'%count' if kind == 'popc' else '%answer'}"


def _call_twin(opcode, inputs, outputs, result):
    """Pass operands through the running `Thread`, where a twin can see those of the whole warp."""
    yield "%thread = load ptr, ptr @emu_thread"
    for i, value in enumerate(inputs):
        yield f"%in{i} = getelementptr i64, ptr %thread, i64 {i}"
        yield f"store {value}, ptr %in{i}"
    if ".sync" in opcode:
        mask = -1 if ".sync.aligned" in opcode else "%a0"
        yield f"call void @emu_together(ptr @{_twin(opcode)}, i32 {mask})"
    else:
        yield f"call void @emu_alone(ptr @{_twin(opcode)})"
    value = "poison" if outputs else ""
    for i, kind in enumerate(outputs):
        yield f"%out{i} = getelementptr i64, ptr %thread, i64 {FIRST_OUTPUT + i}"
        yield f"%v{i} = load {kind}, ptr %out{i}"
        if result.startswith("{"):
            yield f"%r{i} = insertvalue {result} {value}, {kind} %v{i}, {i}"
        value = f"%r{i}" if result.startswith("{") else "%v0"
    yield f"ret {result} {value}"
