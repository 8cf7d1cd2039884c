"""The Q-learning agent, whose switches give DQN and its family; and SARSA(λ)."""
