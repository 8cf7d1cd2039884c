"""Bootstrapped DQN with random priors (Osband et al. 2016 and 2018), as an add-on.

Further heads each learn from half of the steps, and one of them plays each training episode.
glueq train --env glueq/DeepSea-v0 --addon examples/bootstrapped.py:Bootstrapped
"""

import torch
from torch import nn

import glueq


class Head(nn.Module):
    def __init__(self, sizes, scale):
        super().__init__()
        self.learnt, self.scale = nn.Linear(sizes.features, sizes.outputs), scale
        layers = nn.Linear(sizes.inputs, 32, False), nn.LayerNorm(32), nn.Linear(32, sizes.outputs)
        self.prior = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)

    def forward(self, network, states):
        prior = self.scale * self.prior(network.inputs(states))
        return self.learnt(network.features(states)) + prior


class Bootstrapped(nn.Module):
    def __init__(self, sizes, heads=5, prior=3.0):
        super().__init__()
        self.heads = nn.ModuleList(Head(sizes, prior) for _ in range(heads))
        self.playing = nn.Buffer(torch.zeros(sizes.num_envs, dtype=torch.long))

    def act(self, step, online):
        drawn = torch.randint_like(step.env_ids, len(self.heads))
        self.playing[step.env_ids] = drawn.where(step.starts, self.playing[step.env_ids])
        values = torch.stack([online.with_head(head)(step.states) for head in self.heads], dim=1)
        own = values[torch.arange(len(values)), self.playing[step.env_ids]]
        return (own if step.legal is None else own.where(step.legal, -torch.inf)).argmax(dim=1)

    def store(self, step, online):
        return {"masks": torch.rand(len(step.actions), len(self.heads)) < 0.5}

    def loss(self, batch, online, target):
        losses, priorities, metrics = glueq.builtin_loss(batch, online, target)
        for k, (head, older) in enumerate(zip(self.heads, target.addon.heads, strict=True)):
            own = glueq.builtin_loss(batch, online.with_head(head), target.with_head(older))
            losses = losses + own.losses * batch.extras["masks"][:, k]
        return losses, priorities, metrics
