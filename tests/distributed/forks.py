"""Forks after training, after loading and after predicting, and prints what each process then computes."""

import hashlib
import json
import os
import signal
import sys

import numpy as np
import torch

from ampclas import load, train

IMAGES = list(np.random.default_rng(0).integers(0, 256, (64, 8, 8), np.uint8))


def report(model):
    torch.ones(2**20).sum()  # This is large enough to need the threads, whatever the model does.
    scores = hashlib.sha256(model.scores(IMAGES).numpy().tobytes()).hexdigest()
    print(json.dumps([torch.get_num_threads(), scores]), flush=True)


def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(90)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def train_and_fork(run):
    train("device=cpu", "train.max_steps=1", "amp.level=O0", f"output_dir={run}")
    in_a_child(lambda: report(load(run, "cpu")))


if __name__ == "__main__":
    run = sys.argv[1]
    torch.set_num_threads(2)
    in_a_child(lambda: train_and_fork(run))  # This process has then only loaded, as a server has.
    model = load(run, "cpu")
    in_a_child(lambda: report(model))
    report(model)
    in_a_child(lambda: (report(model), in_a_child(lambda: report(model))))
    report(model)
