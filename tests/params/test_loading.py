"""Pretrained weights go from safetensors files straight into shards."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import save_file

import zeropp_jax as zpp
from helpers import assert_close, mesh_of, normal, own_mesh
from zeropp_jax._cli.main import main

ZERO = zpp.Zero(mesh_of())
TREE = {"dense": normal({"kernel": (64, 24), "bias": (7,), "gain": (), "empty": (0, 8)})}
TREE["dense"] |= {
    "half": normal((8, 16)).astype(jnp.bfloat16),
    "ids": np.arange(16, dtype=np.int32),
}
FLAT = {f"dense.{name}": x for name, x in TREE["dense"].items()}


def abstract(tree):
    return jax.eval_shape(lambda: tree)


@pytest.fixture
def folder(tmp_path):
    """The tree in two files with an index, as the Hugging Face hub has large models."""
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(FLAT)}
    for file in set(files.values()):
        save_file({name: x for name, x in FLAT.items() if files[name] == file}, tmp_path / file)
    index = json.dumps({"weight_map": files})
    (tmp_path / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig")
    return tmp_path


@pytest.mark.parametrize("way", ["file", "index", "folder", "folder without an index"])
def test_the_values_and_shardings_are_shard_params(folder, way):
    index = folder / "model.safetensors.index.json"
    if way == "folder without an index":
        index.unlink()
        (folder / "._model-0.safetensors").write_text("Metadata from macOS.")
    else:
        save_file(FLAT, folder / "all in one.safetensors")
    path = {"file": str(folder / "all in one.safetensors"), "index": index}.get(way, folder)
    got, want = ZERO.load_safetensors(path, abstract(TREE)), ZERO.shard_params(TREE)
    assert_close(got, want, 0)
    assert jax.tree.map(lambda x: x.sharding, got) == jax.tree.map(lambda x: x.sharding, want)


@pytest.mark.parametrize("mesh", [mesh_of("3x2"), own_mesh(True, node=2, local=2, model=2)])
def test_tensors_are_renamed_converted_stacked_and_cast_and_new_leaves_kept(tmp_path, mesh):
    layers, zero = normal((6, 14, 10)).astype(np.float16), zpp.Zero(mesh)
    tensors = {f"h.{i}.weight": x for i, x in enumerate(layers)} | {"h.0.mask": np.ones(3, bool)}
    save_file(tensors, tmp_path / "w.safetensors")
    like = {"plain": np.zeros((6, 14, 10), np.float32), "turned": np.zeros((6, 10, 14), np.float32)}
    like = abstract(like) | {"adapter": normal((12, 2))}
    if "model" in mesh.shape:
        like["turned"] = like["turned"].update(sharding=jax.NamedSharding(mesh, jax.P("model")))
    names = [f"h.{i}.weight" for i in range(6)]
    source = {"plain": names, "turned": [(name, np.transpose) for name in names]}
    got = zero.load_safetensors(tmp_path, like, source=source.get, ignore=["*.mask"])
    want = layers.astype(np.float32)
    assert_close(got, {"plain": want, "turned": want.mT, "adapter": like["adapter"]}, 0)
    assert got["turned"].addressable_shards[0].data.size == want.size // mesh.size


def test_an_export_of_an_nnx_model_with_int8_weights_loads_again(tmp_path):
    model = ZERO.quantize_frozen(nnx.Linear(256, 128, rngs=nnx.Rngs(0)), False)
    loaded = ZERO.load_safetensors(exported(tmp_path, nnx.state(model)), ZERO.abstract(model))
    assert isinstance(loaded, nnx.Linear)
    assert_close(nnx.state(loaded), nnx.state(model), 0)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = (nnx.Linear(128, 128, rngs=rngs) for _ in range(2))
        self.last.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(128, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


def exported(folder, tree, *options):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", tree)
    assert main(["export", str(folder / "run"), str(folder / "w.safetensors"), *options]) == 0
    return folder / "w.safetensors"


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_an_export_keeps_statistics_random_streams_and_ties(tmp_path, impl):
    def make(seed):
        return Stateful(nnx.Rngs(jax.random.key(seed, impl=impl)))

    model, x = make(0), normal((8, 128))
    model(x)
    optimizer = nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)
    file = exported(tmp_path, nnx.state((model, optimizer)))
    loaded = ZERO.load_safetensors(file, nnx.eval_shape(lambda: make(1)))
    assert loaded.last.kernel is loaded.first.kernel
    assert loaded.dropout.rngs.count[...] == 1
    assert_close(nnx.state(loaded, nnx.BatchStat), nnx.state(model, nnx.BatchStat), 0)
    loaded = nnx.merge(nnx.graphdef(loaded), jax.device_put(nnx.state(loaded), jax.devices()[0]))
    assert_close(loaded(x), model(x), 0)


def test_a_model_that_was_saved_in_parts_and_without_its_streams(tmp_path):
    model, like = Stateful(nnx.Rngs(0)), Stateful(nnx.Rngs(1))
    model(normal((8, 128)))
    kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
    file = exported(tmp_path, {name: nnx.state(model, kind) for name, kind in kinds.items()})
    loaded = ZERO.load_safetensors(file, like)
    assert_close(nnx.state(loaded, *kinds.values()), nnx.state(model, *kinds.values()), 0)
    keys = (jax.random.key_data(x.dropout.rngs.key[...]) for x in (loaded, like))
    np.testing.assert_array_equal(*keys)


def test_int8_weights_keep_their_scales_and_also_load_as_plain_arrays(tmp_path):
    params = {"w": normal((128, 256))}
    stored = ZERO.quantize_frozen(params, False)
    file = exported(tmp_path, stored, "--dtype", "bf16")
    assert_close(ZERO.load_safetensors(file, abstract(stored)), stored, 0)
    codes, scales = np.asarray(stored["w"].codes), np.asarray(stored["w"].scales)
    want = {"w": codes * scales.repeat(128, axis=1)}
    assert_close(ZERO.load_safetensors(file, abstract(params)), want, 0)


def test_the_host_holds_one_tensor_at_a_time(tmp_path, monkeypatch):
    tensors = normal({f"w{i}": (512, 512) for i in range(16)})
    save_file(tensors, tmp_path / "w.safetensors")
    like, make = abstract(tensors), jax.make_array_from_callback
    # A CPU device may adopt the host's buffer, where an accelerator takes a copy.
    monkeypatch.setattr(
        jax, "make_array_from_callback", lambda *a: jax.block_until_ready(make(*a) + 0)
    )
    ZERO.load_safetensors(tmp_path, like)
    tracemalloc.start()
    got = ZERO.load_safetensors(tmp_path, like)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tensors["w0"].nbytes <= peak < 4 * tensors["w0"].nbytes
    assert {s.data.size for x in got.values() for s in x.addressable_shards} == {512 * 512 // 8}


def changed(**leaves):
    return abstract({"dense": TREE["dense"] | leaves})


@pytest.mark.parametrize(
    ("like", "options", "message"),
    [
        (
            changed(kernal=np.ones(3)),
            {},
            "dense/kernal, which is missing .*nearest is dense.kernel",
        ),
        (changed(kernel=np.ones((24, 64))), {}, r"gives \(64, 24\): use .*np.transpose"),
        (changed(bias=None), {}, "no leaf takes the tensor dense.bias"),
        (changed(bias=np.ones(7, int)), {}, "dense.bias is float32, and its leaf's int32 cannot"),
        (changed(), dict(source=lambda _: None), "dense/bias has no source, and is abstract"),
        (changed(), dict(source=lambda _: 3), "source returned 3 for dense/bias"),
        (changed(), dict(source=lambda _: ["dense.gain"]), "its source lists 1 layers"),
        (changed(), dict(source={}), "source is not a function"),
        (changed(), dict(ignore="*"), r"use a list of patterns, such as \['\*'\]"),
        (
            abstract(np.ones(7)),
            dict(source=lambda _: ("dense.bias", np.diff), ignore=["*"]),
            r"dense.bias, converted, gives \(6,\)",
        ),
        (
            abstract(np.ones(7, np.float16)),
            dict(source=lambda _: ("dense.bias", lambda x: 1e9 * x), ignore=["*"]),
            "float16 cannot hold it",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_refused(folder, like, options, message):
    with pytest.raises(ValueError, match=message):
        ZERO.load_safetensors(folder, like, **options)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("model-0.safetensors", lambda data: data[:-1], "model-0.safetensors is not a whole"),
        ("model-0.safetensors", lambda _: b"", "is not a whole safetensors file"),
        (
            "model-0.safetensors",
            lambda _: b"version https://git-lfs.github.com/spec",
            "git lfs pull",
        ),
        ("model.safetensors.index.json", lambda data: data[:-9], "is not a safetensors index"),
        ("model.safetensors.index.json", lambda _: b"[]", "is not a safetensors index"),
        (
            "model.safetensors.index.json",
            lambda d: d.replace(b"-1", b"-2"),
            "-2.* which is missing",
        ),
    ],
)
def test_damaged_files_are_refused(folder, file, edit, message):
    (folder / file).write_bytes(edit((folder / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        ZERO.load_safetensors(folder, TREE)


@pytest.mark.quick
def test_missing_and_ambiguous_files_are_refused(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        ZERO.load_safetensors(tmp_path / "gpt2", TREE)
    with pytest.raises(ValueError, match=r"has no \.safetensors file"):
        ZERO.load_safetensors(tmp_path, TREE)
    for name in ("model", "model.fp16"):
        save_file(FLAT, tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"Both .* have the tensor"):
        ZERO.load_safetensors(tmp_path, TREE)


@pytest.mark.parametrize("mesh", ["2x4", "3x2"])
def test_layers_and_experts_are_stacked(tmp_path, mesh):
    want, zero = normal((6, 4, 5, 7)), zpp.Zero(mesh_of(mesh))  # Only those two can be split.
    names = [[f"layers.{i}.experts.{j}" for j in range(4)] for i in range(6)]
    save_file({names[i][j]: want[i, j] for i, j in np.ndindex(6, 4)}, tmp_path / "w.safetensors")
    assert_close(zero.load_safetensors(tmp_path, abstract(want), source=lambda _: names), want, 0)
    with pytest.raises(ValueError, match="lists of different lengths"):
        zero.load_safetensors(tmp_path, want, source=lambda _: [*names[1:], names[0][1:]])
    with pytest.raises(ValueError, match="its source lists 6 x 3 layers"):
        zero.load_safetensors(tmp_path, want, source=lambda _: [x[1:] for x in names])


@pytest.mark.parametrize(
    ("code", "want"),
    [("F8_E4M3", [1, -2, 448, 2**-9]), ("F8_E5M2", [0.5, -2, np.nan, 2**-16])],
)
def test_8_bit_floats_are_read_and_can_be_scaled(tmp_path, code, want):
    header = {"w": dict(dtype=code, shape=[4], data_offsets=[0, 4])}
    header["scale"] = dict(dtype="F8_E8M0", shape=[], data_offsets=[4, 5])
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + bytes([0x38, 0xC0, 0x7E, 0x01, 129])
    (tmp_path / "w.safetensors").write_bytes(data)
    source = {"plain": "w", "scaled": (("w", "scale"), lambda w, s: np.float32(w) * np.float32(s))}
    got = ZERO.load_safetensors(tmp_path, normal(dict.fromkeys(source, (4,))), source=source.get)
    np.testing.assert_array_equal(got["plain"], want)
    np.testing.assert_array_equal(got["scaled"], 4 * np.array(want))


def test_a_header_is_read_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    tensors, opened, real = normal({f"t{i}": (8,) for i in range(20)}), [], safetensors.safe_open
    save_file(tensors, tmp_path / "w.safetensors")
    monkeypatch.setattr(safetensors, "safe_open", lambda *x: opened.append(x) or real(*x))
    assert_close(ZERO.load_safetensors(tmp_path, abstract(tensors)), tensors, 0)
    assert len(opened) == 1
