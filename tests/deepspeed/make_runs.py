"""Trains the configs of `deepspeed_runs.json` with DeepSpeed, and writes that file anew.

It needs PyTorch, DeepSpeed and a C++ compiler, but no GPU and no JAX:

    pip install torch==2.13.0 deepspeed==0.20.3
    DS_ACCELERATOR=cpu python tests/deepspeed/make_runs.py new_runs.json

The losses' last digit depends on the machine. To record another config, first add it to
`deepspeed_runs.json` under a new name.
"""

import argparse
import json
import os
from pathlib import Path

import deepspeed
import torch
from regression_task import batch_of, first_params

RUNS = Path(__file__).with_name("deepspeed_runs.json")
STEPS = 20


class Model(torch.nn.Module):
    """The model of `test_deepspeed_training.py`. Calling it gives the loss."""

    def __init__(self):
        super().__init__()
        for name, value in first_params().items():
            self.register_parameter(name, torch.nn.Parameter(torch.from_numpy(value)))

    def forward(self, x):
        hidden = torch.tanh(x @ self.w1 + self.b1)
        return (hidden @ self.w2 - 3 * x[:, :16] * x[:, 16:]).square().sum(1).mean()


def record(config):
    """Returns the learning rate and the loss of each step."""
    model = Model()
    own = json.loads(json.dumps(config))  # DeepSpeed changes the dictionary that it gets.
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=own)
    rates, losses = [], []
    for step in range(STEPS):
        rates.append(round(float(engine.get_lr()[0]), 9))
        batch = torch.from_numpy(batch_of(step))
        microbatches = batch.split(engine.train_micro_batch_size_per_gpu())
        total = 0.0
        for x in microbatches:
            loss = engine(x)
            total += loss.item()
            engine.backward(loss)
            engine.step()
        losses.append(round(total / len(microbatches), 5))
    return {"config": config, "learning_rates": rates, "losses": losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    # A job of one process, which needs no rendezvous and stays on loopback.
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    entries = []
    for name, run in json.loads(RUNS.read_text()).items():
        lines = (f'  "{key}": {json.dumps(x)}' for key, x in record(run["config"]).items())
        entries.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    output.write_text("{\n" + ",\n".join(entries) + "\n}\n")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
