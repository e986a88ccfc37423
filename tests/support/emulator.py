"""Runs a compiled kernel's PTX in NumPy, with all of its threads side by side.

Pallas's interpreter cannot run inline GPU code, nor arrays too large to allocate. This knows only
the instructions that the kernels compile to. It fails on any other, on a misaligned access, on one
outside the given memory, and on a byte that is written twice or never.
"""

import collections
import functools
import operator
import re

import jax.numpy as jnp
import numpy as np

THREADS, WARP = 128, 32
SPAN = 48  # The bits of an address that count bytes inside one buffer.
FLOATS = {"f16": np.float16, "bf16": jnp.bfloat16, "f32": np.float32}
UNDEFINED = np.uint64(0xBAD0_BAD0_BAD0_BAD0)
IGNORED = {"fence", "bar", "elect"}
TOGETHER = {"shfl": WARP, "bar": THREADS}  # How many threads an instruction waits for.
SHARED_BYTES = 256

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": operator.abs,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "rcp": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "div": operator.truediv,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "mov": lambda a: a,
    "cvta": lambda a: a,
}


class Buffer:
    """Some ranges of an array's bytes: each of `parts`, from its offset."""

    def __init__(self, parts):
        self.parts = {at: np.array(x).ravel().view(np.uint8) for at, x in parts.items()}
        self.writes = {at: np.zeros(len(x), int) for at, x in self.parts.items()}

    def access(self, offsets, stored=None):
        loaded, found = np.full(offsets.shape, 255, np.uint8), np.zeros(offsets.shape, bool)
        for start, part in self.parts.items():
            inside = (start <= offsets) & (offsets < start + len(part))
            own = offsets[inside] - start
            if stored is not None:
                part[own] = stored[inside]
                np.add.at(self.writes[start], own, 1)
            loaded[inside], found[inside] = part[own], True
        # LLVM may widen a load up to its alignment, which cannot fault.
        found = found[:, :1] if stored is None else found
        assert found.all(), f"an access at byte {offsets[~found.all(1)][0, 0]} is out of bounds"
        return loaded


def run(ptx, programs, inputs, outputs):
    """Runs these programs of the grid. Each is a number, or its coordinates `(x, y)`."""
    with np.errstate(all="ignore"):
        _Machine(programs, [*inputs, *outputs]).run(ptx)
    for buffers, times in (inputs, 0), (outputs, 1):
        assert all((x == times).all() for buffer in buffers for x in buffer.writes.values())


@functools.cache
def _parse(ptx):
    """Each instruction as its guard, name and operands, and where each label points."""
    body = ptx[ptx.index("{") + 1 : ptx.rindex("ret;") + 4]
    body = re.sub(r"__dynamic_shmem\w*", "0", body)
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma|shared)\b.*|^\s*[{}]\s*$", "", body, flags=re.M)
    code, labels = [], {}
    for statement in body.split(";")[:-1]:
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", statement), len(code))
        statement = re.sub(r"\$\w+:", "", statement)
        if match := re.fullmatch(r"\s*(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S):
            code.append((match[1], match[2], re.findall(r"\{.*?\}|[^,\s]+", match[3])))
    return code, labels


@functools.cache
def _bits(kind):
    return 8 if kind == "pred" else int(re.sub(r"\D", "", kind))


@functools.cache
def _dtype(kind):
    return FLOATS.get(kind) or np.dtype(f"{'i' if kind[0] == 's' else 'u'}{_bits(kind) // 8}")


class _Machine:
    def __init__(self, programs, buffers):
        grid = np.reshape(programs, (len(programs), -1)).astype(np.uint64).repeat(THREADS, axis=0)
        self.threads, self.buffers = np.arange(len(grid)), buffers
        self.registers = collections.defaultdict(lambda: np.full(len(grid), UNDEFINED))
        self.registers |= {f"%ctaid.{name}": x for name, x in zip("xy", grid.T, strict=False)}
        self.shared = Buffer({0: np.full(len(programs) * SHARED_BYTES, 255, np.uint8)})
        self.registers["%tid.x"] = (self.threads % THREADS).astype(np.uint64)

    def run(self, ptx):
        """The threads that are furthest behind go next, unless they have to wait for others."""
        code, labels = _parse(ptx)
        places = np.zeros(len(self.threads), int)
        while (places < len(code)).any():
            for place in np.unique(places):
                guard, name, operands = code[place]
                self.active, (name, *modifiers) = places == place, name.split(".")
                groups = self.active.reshape(-1, TOGETHER.get(name, 1))
                if (groups.all(1) == groups.any(1)).all():
                    break
            places[self.active] += 1
            if guard:
                self.active &= self.holds(guard)
            if name in ("bra", "ret"):
                places[self.active] = labels[operands[0]] if operands else len(code)
            elif name not in IGNORED:
                self.execute(name, modifiers, operands)

    def holds(self, predicate):
        return self.read(predicate.lstrip("!"), "pred") & 1 != (predicate[0] == "!")

    def read(self, operand, kind):
        if operand[0] == "{":
            parts = re.findall(r"[^{},\s]+", operand)
            parts = [self.read(x, f"b{_bits(kind) // len(parts)}") for x in parts]
            return np.stack(parts, axis=1).view(_dtype(kind))[:, 0]
        if operand[0] == "%":
            raw = self.registers[operand]
        else:
            number = int(operand.replace("0f", "0x").rstrip("U"), 0) % 2**64
            raw = np.full(len(self.threads), number, np.uint64)
        return raw.astype(f"u{_bits(kind) // 8}").view(_dtype(kind))

    def write(self, operand, x):
        names = re.findall(r"[^{},\s]+", operand)
        parts = np.ascontiguousarray(x).reshape(len(self.threads), -1).view(np.uint8)
        parts = parts.view(f"{'i' if x.dtype.kind == 'i' else 'u'}{parts.shape[1] // len(names)}")
        for name, part in zip(names, parts.T, strict=True):
            old = self.registers[name]
            self.registers[name] = np.where(self.active, part.astype(np.uint64), old)

    def execute(self, name, modifiers, operands):
        (out, *sources), kind = operands, modifiers[-1]
        if name in ("ld", "st"):
            return self.access(name, modifiers, operands)
        special = getattr(self, f"_{name}", None)
        if special and (x := special(modifiers, *sources)) is not None:
            return self.write(out, x)
        dtype = np.dtype(_dtype(kind.removesuffix("x2")))
        register = f"b{16 * dtype.itemsize}" if kind.endswith("x2") else kind
        x = ARITHMETIC[name](*(self.read(x, register).view(dtype) for x in sources))
        return self.write(out, x.astype(dtype))

    def access(self, name, modifiers, operands):
        address, registers = operands if name == "st" else operands[::-1]
        base, *offset = address[1:-1].split("+")
        if modifiers[0].startswith("param"):
            number = int(base.rpartition("_")[2])
            return self.write(registers, np.full(len(self.threads), number << SPAN, np.uint64))
        names, kind = re.findall(r"[^{},\s]+", registers), modifiers[-1]
        size = len(names) * _bits(kind) // 8
        is_shared = modifiers[0] == "shared"
        own = self.threads // THREADS * SHARED_BYTES * is_shared
        addresses = (own + self.read(base, "s64") + sum(map(int, offset)))[self.active]
        if not len(addresses):
            return None
        assert (addresses % size == 0).all(), f"an access of {size} bytes is misaligned"
        [number] = np.unique(addresses >> SPAN)
        buffer = self.shared if is_shared else self.buffers[number]
        offsets = addresses[:, None] % 2**SPAN + np.arange(size)
        if name == "st":
            stored = np.stack([self.read(x, kind) for x in names], axis=1).view(np.uint8)
            return buffer.access(offsets, stored[self.active])
        loaded = np.zeros((len(self.threads), size), np.uint8)
        loaded[self.active] = buffer.access(offsets)
        return self.write(registers, loaded.view(_dtype(kind)))

    def _mul(self, modifiers, a, b, c="0"):
        mode, kind = modifiers[0], modifiers[-1]
        if mode not in ("wide", "hi"):
            return None
        product = self.read(a, kind).astype(object) * self.read(b, kind).astype(object)
        if mode == "hi":
            product >>= _bits(kind)
        result = f"u{_bits(kind) * (2 if mode == 'wide' else 1)}"
        return (product % 2 ** _bits(result)).astype(_dtype(result)) + self.read(c, result)

    _mad = _mul

    def _shl(self, modifiers, a, b):
        a = self.read(a, modifiers[-1])
        return a << np.minimum(self.read(b, "u32"), 64).astype(a.dtype)

    def _shr(self, modifiers, a, b):
        a = self.read(a, modifiers[-1])
        return a >> np.minimum(self.read(b, "u32"), 64).astype(a.dtype)

    def _bfe(self, modifiers, a, start, count):
        a = self.read(a, modifiers[-1])
        above = 8 * a.itemsize - int(count)
        return a << (above - int(start)) >> above

    def _lop3(self, _, a, b, c, table):
        inputs = [self.read(x, "b32") for x in (c, b, a)]
        rows = [row for row in range(8) if int(table, 0) >> row & 1]
        terms = [[x if row >> i & 1 else ~x for i, x in enumerate(inputs)] for row in rows]
        return np.bitwise_or.reduce(np.bitwise_and.reduce(terms, axis=1))

    def _prmt(self, modifiers, a, b, selector):
        assert modifiers == ["b32"]
        choices = self.read(f"{{{a}, {b}}}", "b64")[:, None].view(np.uint8)
        nibbles = self.read(selector, "s32")[:, None] >> np.arange(0, 16, 4)
        chosen = np.take_along_axis(choices, nibbles & 7, axis=1)
        return np.where(nibbles & 8, (chosen >> 7) * np.uint8(255), chosen)

    def _cvt(self, modifiers, *sources):
        *rounding, target, kind = modifiers
        assert rounding in ([], ["rn"])
        values = [self.read(x, kind).astype(_dtype(target.removesuffix("x2"))) for x in sources]
        return np.stack(values[::-1], axis=1)

    def _setp(self, modifiers, a, b, other=None):
        test, *combine, kind = modifiers
        a, b = self.read(a, kind), self.read(b, kind)
        unordered = (a != a) | (b != b)
        holds = np.where(unordered, test[-1] == "u", COMPARISONS[test.removesuffix("u")](a, b))
        return ARITHMETIC[combine[0]](holds, self.holds(other)) if combine else holds

    def _selp(self, modifiers, a, b, choice):
        return np.where(self.holds(choice), *(self.read(x, modifiers[-1]) for x in (a, b)))

    def _max(self, modifiers, a, b):
        if modifiers == ["f32"]:  # Without `.NaN`, it drops one.
            return np.fmax(self.read(a, "f32"), self.read(b, "f32"))
        return None

    def _shfl(self, modifiers, a, lane, clamp, members):
        assert (clamp, members) == ("31", "-1")
        sources = {"bfly": self.threads ^ int(lane), "idx": self.threads & -WARP | int(lane)}
        return self.read(a, "b32")[sources[modifiers[1]]]
