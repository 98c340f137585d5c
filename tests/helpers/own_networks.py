"""Bodies, heads and recurrent cores as users write them, with their mistakes."""

import torch
from torch import nn

from trouper.distributions import Categorical, SquashedGaussian


class Gated(nn.Module):
    def __init__(self, inputs, sizes=(8,), dropout=0.0):
        super().__init__()
        assert isinstance(sizes, tuple)
        self.values, self.gates, self.dropout = (
            nn.Linear(inputs, sizes[0]),
            nn.Linear(inputs, sizes[0]),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        return self.dropout(self.values(x.mul_(2)) * self.gates(x).sigmoid())


class Centring(Gated):
    def forward(self, x):
        return x - x.mean(0)


class Annealed(Gated):
    """Its gain is a plain attribute, which no actor is sent."""

    gain = 1.0

    def forward(self, x):
        return self.gain * super().forward(x)


class Normal(nn.Module):
    def __init__(self, features, actions, squashed=False):
        super().__init__()
        self.linear, self.squashed = nn.Linear(features, 2 * actions), squashed

    def forward(self, features, mask):
        mean, log_std = self.linear(features).chunk(2, 1)
        return SquashedGaussian(mean, log_std) if self.squashed else torch.distributions.Normal(mean, log_std.exp())


class Choice(nn.Module):
    def __init__(self, features, actions):
        super().__init__()
        self.linear = nn.Linear(features, actions)

    def forward(self, features, mask):
        return Categorical(3 * self.linear(features), mask)


class Bare(Choice):
    def forward(self, features, mask):
        return self.linear(features)


class Leaky(nn.Module):
    """It has a learned first state, and outputs of another width than its state's."""

    def __init__(self, inputs, size):
        super().__init__()
        self.first, self.write, self.read = nn.Parameter(torch.randn(size)), nn.Linear(inputs, size), nn.Linear(size, 3)

    def initial_state(self):
        return self.first

    def step(self, x, state):
        state = 0.8 * state + self.write(x).tanh()
        return self.read(state), state


class Unrolled(Leaky):
    def __init__(self, inputs, size, leak=0.8):
        super().__init__(inputs, size)
        self.leak = leak

    def unroll(self, x, state):
        states = [state := self.leak * state + row for row in self.write(x).tanh()]
        return self.read(torch.stack(states))


class Reading(nn.Module):
    """An encoder that reads an observation's numbers in turn."""

    def __init__(self, shapes):
        super().__init__()
        self.rnn = nn.GRU(1, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, observations):
        return self.rnn(observations["obs"][:, :, None])[0][:, -1]


class Resizing(nn.Module):
    def __init__(self, shapes, mode):
        super().__init__()
        self.linear, self.mode = nn.Linear(*shapes["obs"], 4), mode

    def forward(self, observations):
        rows = self.linear(observations["obs"])[:, None]
        return nn.functional.interpolate(rows, 7, mode=self.mode)[:, 0]


class Checking(Gated):
    """It reads a value on the host, which no CUDA graph can hold."""

    def forward(self, x):
        assert not x.isnan().any()
        return super().forward(x)


class Experts(Gated):
    def forward(self, x):
        outputs, is_first = x.new_zeros(len(x), 8), x[:, 0] > 0
        outputs[is_first], outputs[~is_first] = self.values(x[is_first]), self.gates(x[~is_first])
        return outputs


class Shifting(Gated):
    def forward(self, x):
        logits = self.values(x)
        return (logits - logits.max()).softmax(1)
