"""Measures each qgZ codec's error on a pretrained GPT-2's gradients, in a reduce-scatter.

Each of 2 x 4 simulated devices has the gradient of its own rows of text. It needs the gpt2-example
extra, and downloads the model.
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
from flax import nnx
from tokenizers import Tokenizer

import lib  # noqa: F401 (It puts the examples on the path.)
import zeropp_jax as zpp

import corpus
import hub
from finetune_gpt2 import GPT2, load

NODES, LOCAL_SIZE, ROWS, CONTEXT = 2, 4, 2, 64
AXES = "node", "local"
CODECS = {
    '`"paper"`': "paper",
    "int8, int4, blocks of 128": (zpp.Codec(8, 128), zpp.Codec(4, 128)),
    '`"hadamard"`': "hadamard",
}


def gpt2_gradients(name: str) -> dict[str, np.ndarray]:
    """Returns each device's gradient of four matrices from different depths."""
    folder = hub.folder_of(name)
    model = load(zpp.Zero(zpp.make_mesh(devices=jax.devices()[:1])), folder, CONTEXT)
    text = Tokenizer.from_file(folder / "tokenizer.json").compile().encode(corpus.read_text(None))
    batches = corpus.batches(np.array(text.ids), ROWS, CONTEXT + 1, seed=0)
    last = len(model.h) - 1

    @nnx.jit
    def matrices(model: GPT2, tokens: Any) -> list[jax.Array]:
        h = nnx.grad(GPT2.loss)(model, tokens)["h"]
        attention = h[0]["attn"]["c_attn"], h[last // 3]["attn"]["c_proj"]
        mlp = h[2 * last // 3]["mlp"]["c_fc"], h[last]["mlp"]["c_proj"]
        return [layer["kernel"][...] for layer in (*attention, *mlp)]

    terms = [matrices(model, next(batches)) for _ in range(NODES * LOCAL_SIZE)]
    names = "QKV", "Attention out", "MLP up", "MLP down"
    return {name: np.stack([term[i] for term in terms]) for i, name in enumerate(names)}


def gaussian_gradients() -> np.ndarray:
    """Returns Gaussian gradients whose columns have log-normal scales."""
    rng = np.random.default_rng(0)
    terms = rng.standard_normal((NODES * LOCAL_SIZE, 256, 1024)) * rng.lognormal(size=1024)
    return terms.astype(np.float32)


def error(terms: np.ndarray, codecs: Any) -> float:
    """Returns the relative L2 error of the reduce-scattered sum, against NumPy's."""
    scatter = functools.partial(zpp.collectives.reduce_scatter, codecs=codecs)
    mesh = zpp.make_mesh(LOCAL_SIZE, jax.devices()[: NODES * LOCAL_SIZE])
    summed = jax.shard_map(scatter, mesh=mesh, in_specs=jax.P(AXES), out_specs=jax.P(AXES))
    got, want = jax.jit(summed)(np.concatenate(terms)), terms.sum(0, dtype=np.float64)
    return float(np.linalg.norm(np.asarray(got) - want) / np.linalg.norm(want))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="default: %(default)s")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", NODES * LOCAL_SIZE)
    gradients = gpt2_gradients(args.model) | {"Gaussian": gaussian_gradients()}
    print(f"| Recipe | {' | '.join(gradients)} |\n{'|---' * (len(gradients) + 1)}|")
    rows = {name: [error(x, codecs) for x in gradients.values()] for name, codecs in CODECS.items()}
    rows["The last over the first"] = list(np.divide(rows['`"hadamard"`'], rows['`"paper"`']))
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(f'{x:.3f}' for x in values)} |")


if __name__ == "__main__":
    main()
