"""The off-policy actor-critic agent: DDPG, with the changes of TD3 and SAC as switches."""
