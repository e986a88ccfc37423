"""Runs a model's folder under `transformers`, in float32. It is a script for another Python.

Arguments: the folder, an `.npz` of `tokens` and `mask`, and the `.npz` to write.
"""

import sys

import numpy as np
import torch
import transformers


def main(folder: str, given: str, result: str) -> None:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    transformers.AutoTokenizer.from_pretrained(folder)
    with np.load(given) as rows:
        tokens, mask = torch.tensor(rows["tokens"]).long(), torch.tensor(rows["mask"])
    total = 0.0
    with torch.no_grad():
        for row, labels in zip(tokens, torch.where(mask, tokens, -100), strict=True):
            loss = model(row[None], labels=labels[None]).loss
            total += float(loss) * int((labels[1:] >= 0).sum())
        logits = model(tokens[:4, :-1]).logits.numpy()
    faults = sum(len(info[f"{kind}_keys"]) for kind in ("missing", "unexpected", "mismatched"))
    np.savez(result, loss=total / int(mask[:, 1:].sum()), logits=logits, faults=faults)


if __name__ == "__main__":
    main(*sys.argv[1:])
