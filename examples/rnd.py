"""Random network distillation (Burda et al. 2019), as an add-on to any agent.

A predictor learns to imitate a fixed random network. Its error is large in states that it has
seldom seen, and the agent gets that error as a bonus. The predictor is linear, since a deeper one
learns a state of a small task before the agent has been drawn back to it.

glueq train --env glueq/DeepSea-v0 --addon examples/rnd.py:RandomDistillation
"""

from torch import nn

import glueq


class RandomDistillation(nn.Module):
    def __init__(self, sizes, weight=5.0, units=64):
        super().__init__()
        self.weight = weight
        self.fixed = nn.Sequential(nn.Flatten(), nn.Linear(sizes.inputs, units, bias=False))
        self.fixed.append(nn.LayerNorm(units)).requires_grad_(False)
        self.predictor = nn.Sequential(nn.Flatten(), nn.Linear(sizes.inputs, units, bias=False))

    def novelty(self, inputs):
        return (self.predictor(inputs) - self.fixed(inputs)).square().mean(dim=1)

    def bonus(self, steps, online):
        return self.weight * self.novelty(online.inputs(steps.next_states))

    def loss(self, batch, online, target):
        losses, priorities, metrics = glueq.builtin_loss(batch, online, target)
        errors = self.novelty(online.inputs(batch.states))
        return losses + errors, priorities, {**metrics, "novelty": errors}
