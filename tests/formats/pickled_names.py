"""What the pickles in data/ refer to by name. The module and its names must stay as they are."""

import numpy as np

import fuser


class Scaled(fuser.FusionDefinition):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def definition(self):
        self.x = self.define_tensor([-1])
        self.sizes = self.x.shape()
        self.add_output(self.x * self.factor)


@fuser.jit
def decorated(x):
    return np.exp(x) + 1


def plain(x):
    return x - x.mean()


def noisy(x):
    for _ in range(len(x)):
        x = x + np.random.random()
    return x
