"""Munchausen DQN (Vieillard, Pietquin and Geist 2020), as a loss of one's own.

glueq train --rom pong --loss examples/munchausen.py:loss --double-q --dueling
"""

import torch


def loss(batch, online, target, temperature=0.03, alpha=0.9, floor=-1.0):
    def taken(values):
        return values.gather(1, batch.actions[:, None]).squeeze(1)

    log_policy = torch.log_softmax(target(batch.states) / temperature, dim=1)
    bonus = alpha * (temperature * taken(log_policy)).clamp(floor, 0)

    # Under --double-q the online network gives the next policy, and the target values it.
    selection = target.selection_values(batch.next_states)
    policy = torch.softmax(selection.masked_fill(~batch.legal_next, -torch.inf) / temperature, 1)
    entropy = -torch.xlogy(policy, policy).sum(dim=1)
    soft_value = (policy * target(batch.next_states)).sum(dim=1) + temperature * entropy

    q = taken(online(batch.states))
    wanted = batch.rewards + bonus + batch.discounts * soft_value
    losses = torch.nn.functional.huber_loss(q, wanted, reduction="none")
    return losses, (wanted - q).abs(), {"bonus": bonus.mean()}
