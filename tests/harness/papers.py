"""PowerSGD and DiLoCo as their papers give them, in NumPy and with nothing of kps."""

import numpy as np


class PowerSGD:
    """Algorithms 1 and 2 of Vogels et al. (2019), for one matrix. By linearity, its one worker with
    the joined gradient stands for any number.
    """

    def __init__(self, rank, shape):
        self.q = np.random.default_rng(0).standard_normal((rank, shape[1]), "float32").T
        self.error = np.zeros(shape)

    def __call__(self, gradient):
        m = gradient.reshape(self.error.shape) + self.error
        p = np.linalg.qr(m @ self.q)[0]
        self.q = m.T @ p
        self.error = m - p @ self.q.T
        return (p @ self.q.T).reshape(gradient.shape).astype(gradient.dtype)


def low_rank(rank, shapes):
    """For a list of gradients. Each shape is that of its matrix, or None to leave it as it is."""
    each = [PowerSGD(rank, shape) if shape else np.asarray for shape in shapes]
    return lambda gradients: [f(gradient) for f, gradient in zip(each, gradients, strict=True)]


def diloco(weights, rounds, train, rate=0.7, momentum=0.7, shares=None, compress=list):
    """Algorithm 1 of Douillard et al. (2023). `train(weights)` gives each worker's new weights."""
    velocities = [np.zeros_like(each) for each in weights]
    for _ in range(rounds):
        ends = zip(*train([each.copy() for each in weights]), strict=True)
        means = (np.average(own, 0, shares).astype(own[0].dtype) for own in ends)
        changes = compress([old - new for old, new in zip(weights, means, strict=True)])
        velocities = [momentum * v + d for v, d in zip(velocities, changes, strict=True)]
        rows = zip(weights, changes, velocities, strict=True)
        weights = [old - rate * (d + momentum * v) for old, d, v in rows]
    return weights
