"""Runs the Llama example, and notes each step's rows and loss. `KILL_AFTER` ends process 1."""

import json
import os
import signal
import time

import jax

import finetune_llama
import zeropp_jax as zpp


def watched(trainer, state, batch, step=zpp.Trainer.step):
    if str(state.step) == os.environ.get("KILL_AFTER") and jax.process_index() == 1:
        while not os.path.exists(os.environ["ONCE_THERE_IS"]):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    state, metrics = step(trainer, state, batch)
    with open(f"steps{jax.process_index()}.jsonl", "a") as file:
        print(json.dumps([state.step, batch["tokens"].tolist(), float(metrics["loss"])]), file=file)
    return state, metrics


if __name__ == "__main__":
    zpp.Trainer.step = watched
    finetune_llama.run(finetune_llama.finetune, finetune_llama.parse_arguments())
