"""The first weights and the batches of the recorded runs, in NumPy for both frameworks."""

import numpy as np


def first_params():
    (i, j), (k, m) = np.indices((32, 64)), np.indices((64, 16))
    return {
        "w1": np.float32(0.2 * np.sin(1 + 0.7 * i + 1.3 * j + 0.11 * i * j)),
        "b1": np.float32(0.1 * np.sin(j[0])),
        "w2": np.float32(0.2 * np.cos(2 + 0.9 * k + 0.4 * m + 0.07 * k * m)),
    }


def batch_of(step):
    i, j = np.indices((32, 32))
    return np.float32(np.sin(0.37 * (32 * step + i) * (1 + 0.1 * j) + j))
