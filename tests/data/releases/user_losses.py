"""A user's own loss, which a stored run keeps in its `code/` folder."""

import torch


def jittered(batch, online, target):
    """It draws from torch's generator, so a resumed run must seed that as its release did."""
    q = online(batch.states).gather(1, batch.actions[:, None])[:, 0]
    errors = batch.rewards + batch.discounts * target(batch.next_states).amax(dim=1) - q
    return torch.rand(len(q)) * errors.square(), errors, {"q": q.mean()}
