"""Weights go back into the form that they were loaded from. The format's library reads them."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh
from zeropp_jax._safetensors import writer

ZERO = zpp.Zero(mesh_of())
SHAPES = {"embed": (30, 16), "qkv": (48, 16), "rotary": (16, 8), "gate": (8, 16), "up": (8, 16)}
SHAPES |= {f"expert.{i}.{j}": (24, 16) for i in range(2) for j in range(4)} | {"gain": ()}
SOURCE = {
    "embed": ("embed", lambda x: np.pad(x, ((0, 2), (0, 0)))),
    "q": ("qkv", lambda x: x[:16].T),
    "k": ("qkv", lambda x: jnp.asarray(x, jnp.bfloat16)[16:32].T),  # The rest is not loaded.
    "rotary": ("rotary", lambda x: x.reshape(2, 4, 2, 8).swapaxes(1, 2).reshape(16, 8)),
    "fused": (("gate", "up"), lambda *x: np.concatenate(x)),
    "experts": [[(f"expert.{i}.{j}", np.transpose) for j in range(4)] for i in range(2)],
    "gain": "gain",
}
LEAVES = {"embed": (32, 16), "q": (16, 16), "k": (16, 16), "rotary": (16, 8), "fused": (16, 16)}
LEAVES |= {"experts": (2, 4, 16, 24), "gain": ()}


def tensors(seed, dtype=jnp.bfloat16):
    made = jax.tree.map(lambda x: x.astype(dtype), normal(SHAPES, seed))
    return made | {"mask": np.tri(4, dtype=bool)}


def model(folder, values):
    folder.mkdir()
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    return folder


def loaded(zero, folder, dtype=jnp.float32):
    like = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in LEAVES.items()}
    return zero.load_safetensors(folder, like, source=SOURCE.get, ignore=["mask", "head"])


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def read(folder):
    """Each tensor's dtype, shape and bytes."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: x for file in files for name, x in safetensors.deserialize(file.read_bytes())}


@pytest.mark.parametrize(
    ("stored", "held"),
    [("bfloat16", "float32"), ("float32", "bfloat16"), ("float8_e4m3fn", "float32")],
)
def test_loading_and_saving_returns_every_bit(tmp_path, stored, held):
    values = tensors(0, jnp.dtype(stored))
    values["rotary"][0, :2] = np.nan, -0.0
    base = model(tmp_path / "base", values)
    params = loaded(ZERO, base, jnp.dtype(held))
    ZERO.save_safetensors(tmp_path / "new", params, base=base, source=SOURCE.get)
    assert read(tmp_path / "new") == read(base)
    with safetensors.safe_open(tmp_path / "new/model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    "zero",
    [
        ZERO,
        zpp.Zero(mesh_of("1x1")),
        zpp.Zero(own_mesh(True, fsdp=6), data_axis="fsdp", local_size=2),
    ],
)
def test_each_element_goes_back_to_its_place(tmp_path, zero):
    old, want = tensors(0), tensors(1)
    base = model(tmp_path / "base", old | {"head": old["embed"]})
    params = loaded(zero, model(tmp_path / "trained", want))
    zero.save_safetensors(tmp_path / "new", params, base=base, source=SOURCE.get)
    want["qkv"][32:] = old["qkv"][32:]
    want["head"] = want["embed"]  # It was a second copy of that.
    assert_close(load_file(tmp_path / "new/model.safetensors"), want, 0)


def test_second_copies_follow_unless_they_are_left_out_or_unclear(tmp_path):
    old, new = normal({"w": (4, 8), "b": (8,)}), normal({"w": (4, 8), "b": (8,)}, 1)
    base = model(tmp_path / "base", old | {"w2": old["w"], "w3": old["w"], "b2": old["b"]})
    ZERO.save_safetensors(tmp_path / "new", new | {"w3": 0 * old["w"]}, base=base, ignore=["w3"])
    want = new | {"w2": new["w"], "w3": old["w"], "b2": new["b"]}
    assert_close(load_file(tmp_path / "new/model.safetensors"), want, 0)
    with pytest.raises(ValueError, match="No leaf takes w2, and it was equal to w and w3"):
        ZERO.save_safetensors(tmp_path / "unclear", new | {"w3": old["w"]}, base=base)


def test_masters_are_rounded_to_nearest_in_a_tensor_with_more_elements_than_its_dtype_counts(
    tmp_path,
):
    base = model(tmp_path / "base", {"w": np.zeros((300, 260), jnp.bfloat16)})
    w, source = normal((260, 300)), lambda _: ("w", lambda x: x.astype(jnp.bfloat16).T[::-1])
    ZERO.save_safetensors(tmp_path / "new", w, base=base, source=source)
    got = load_file(tmp_path / "new/model.safetensors")["w"]
    np.testing.assert_array_equal(got, w[::-1].T.astype(jnp.bfloat16))


def test_a_module_with_ties_random_streams_and_int8_weights(tmp_path):
    def make():
        rngs = nnx.Rngs(0)
        first, last = (nnx.Linear(128, 128, rngs=rngs) for _ in range(2))
        last.kernel = first.kernel
        return nnx.Sequential(first, nnx.Dropout(0.5, rngs=rngs), last)

    shapes = {"layers.0.kernel": (128, 128), "layers.0.bias": (128,), "layers.2.bias": (128,)}
    values = normal(shapes)
    base = model(tmp_path / "base", values)
    module = ZERO.quantize_frozen(ZERO.load_safetensors(base, make()), False)
    module.layers[2].bias[...] += 1
    ZERO.save_safetensors(tmp_path / "new", module, base=base)
    int8 = jax.device_get(module.layers[0].kernel.get_value())
    values["layers.0.kernel"] = int8.codes * int8.scales
    values["layers.2.bias"] += 1
    assert_close(load_file(tmp_path / "new/model.safetensors"), values, 0)


def test_the_other_files_are_copied_and_old_weights_are_not(tmp_path):
    base = model(tmp_path / "base", tensors(0))
    kept = "config.json", "tokenizer.model", "tokenizer.bin", "2_Dense/pytorch_model.bin"
    dropped = "pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/model.onnx", ".git/HEAD"
    for name in kept + dropped:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(name)
    model(base / "earlier", tensors(1))
    save_file({"value_head": np.ones(1)}, base / "2_Dense/model.safetensors")
    (base / "loop").symlink_to(base)
    (tmp_path / "blob").write_text("linked")  # As in the hub's cache.
    (base / "vocab.json").symlink_to(tmp_path / "blob")
    params = loaded(ZERO, base)
    ZERO.save_safetensors(base / "tuned", params, base=base, source=SOURCE.get)
    found = contents(base / "tuned")
    del found["model.safetensors"], found["2_Dense/model.safetensors"]
    assert found == {name: name.encode() for name in kept} | {"vocab.json": b"linked"}
    assert not (base / "tuned/vocab.json").is_symlink()

    (tmp_path / "alone").mkdir()
    file = base / "model.safetensors"
    ZERO.save_safetensors(tmp_path / "alone", params, base=file, source=SOURCE.get)
    assert list(contents(tmp_path / "alone")) == ["model.safetensors"]


def test_large_outputs_are_split_and_a_split_base_keeps_its_files(tmp_path):
    base, split = model(tmp_path / "base", tensors(0)), tmp_path / "split"
    params = loaded(ZERO, base)
    ZERO.save_safetensors(split, params, base=base, source=SOURCE.get, max_file_bytes=2000)
    index = json.loads((split / "model.safetensors.index.json").read_text())
    files = {x.name: load_file(x) for x in split.glob("*.safetensors")}
    assert sorted(files) == [f"model-{i:05}-of-00007.safetensors" for i in range(1, 8)]
    assert index["weight_map"] == {name: file for file, xs in files.items() for name in xs}
    sizes = [sum(x.nbytes for x in xs.values()) for xs in files.values()]
    assert max(sizes) <= 2000
    assert sum(sizes) == index["metadata"]["total_size"]
    assert read(split) == read(base)
    ZERO.save_safetensors(tmp_path / "again", loaded(ZERO, split), base=split, source=SOURCE.get)
    assert contents(tmp_path / "again") == contents(split)


def doubled_in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    "old", [normal((4, 8)), np.ones((4, 8), "f"), np.zeros((4, 8), "f")], ids=["any", "1", "0"]
)
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x * 0.5,
        lambda x: x + 1,
        lambda x: x * x,
        lambda x: x / np.linalg.norm(x),
        lambda x: x.view(np.int32).astype(np.float32),
        lambda x: np.zeros_like(x),
        lambda x: np.tile(x[:2], (2, 1)),
        doubled_in_place,
        np.abs,
        np.negative,
        np.sort,
    ],
)
def test_a_function_that_does_more_than_rearrange_is_refused_by_name(tmp_path, old, convert):
    base = model(tmp_path / "base", {"a": np.ones(3, np.float32), "b.weight": old})
    params, source = (
        normal({"a": (3,), "layer": (4, 8)}, 1),
        dict(a="a", layer=("b.weight", convert)),
    )
    with pytest.raises(ValueError, match=r"cannot be inverted for layer: .*b\.weight"):
        ZERO.save_safetensors(tmp_path / "new", params, base=base, source=source.get)
    assert [x.name for x in tmp_path.iterdir()] == ["base"]


@pytest.mark.parametrize(
    ("leaves", "source", "message"),
    [
        (dict(lora=np.ones(2)), {}, "lora has no source, so it would be lost"),
        (dict(embed=normal((32, 16))), {}, "embed has changed where source pads embed"),
        (dict(copy=np.float32(5)), dict(copy="gain"), "no value of gain gives copy and gain as"),
        (dict(gain=np.float32(1e6)), {}, "gain is float16, which cannot hold"),
        (dict(gain=np.ones(2)), {}, r"gain needs the shape \(2,\), but gain gives \(\)"),
        (dict(gain=jax.ShapeDtypeStruct((), "float32")), {}, "gain has no values"),
    ],
)
def test_nothing_is_lost_in_silence(tmp_path, leaves, source, message):
    base = model(tmp_path / "base", tensors(0, np.float16))
    params = loaded(ZERO, base) | leaves
    with pytest.raises(ValueError, match=message):
        ZERO.save_safetensors(tmp_path / "new", params, base=base, source=(SOURCE | source).get)
    assert [x.name for x in tmp_path.iterdir()] == ["base"]
    ZERO.save_safetensors(tmp_path / "new", params, base=base, source=SOURCE.get, ignore=[*leaves])
    assert read(tmp_path / "new") == read(base)


def test_no_folder_is_overwritten_or_left_half_written(tmp_path, monkeypatch):
    base = model(tmp_path / "base", tensors(0))
    params, before = loaded(ZERO, base), contents(base)
    for folder in base, base / "model.safetensors":
        with pytest.raises(ValueError, match="exists, and is not an empty folder"):
            ZERO.save_safetensors(folder, params, base=base, source=SOURCE.get)
    assert contents(base) == before

    def full(*_):
        assert not (tmp_path / "new").exists()
        raise OSError(28, "No space left on device")

    (tmp_path / ".new.0123abcd.partial").mkdir()  # From a process that was killed.
    monkeypatch.setattr(writer, "append", full)
    with pytest.raises(ValueError, match=r"Cannot write .*new: .*No space left"):
        ZERO.save_safetensors(tmp_path / "new", params, base=base, source=SOURCE.get)
    assert [x.name for x in tmp_path.iterdir()] == ["base"]


def test_the_host_holds_one_tensor_at_a_time(tmp_path):
    values = normal({f"w{i}": (256, 256) for i in range(64)})
    base, names = model(tmp_path / "base", values), [(name, np.transpose) for name in values]
    params = ZERO.shard_params(normal((64, 256, 256), 1))
    ZERO.save_safetensors(tmp_path / "compiled", params, base=base, source=lambda _: names)
    tracemalloc.start()
    ZERO.save_safetensors(tmp_path / "new", params, base=base, source=lambda _: names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * values["w0"].nbytes
