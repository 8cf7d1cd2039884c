"""Stand-ins for a GPU, on which glueq's own CUDA code runs unchanged.

They replace parts of torch and nothing of glueq. They know no real kernels or cuDNN.
"""

# A dozen updates an epoch, so that most are replays.
SHORT = {
    "device": "cuda",
    "epochs": 1,
    "steps_per_epoch": 64,
    "test_length": 0,
    "num_envs": 4,
    "test_envs": 1,
    "frame_cap": 12,
    "test_frame_cap": 8,
}
REPLAYING = SHORT | {
    "replay_start_size": 24,
    "max_history": 100,
    "batch_size": 8,
    "update_frequency": 4,
    "n_step": 2,
    "freeze_interval": 16,
    "epsilon_schedule": "linear(0.5, 0.1, 64)",
    "exploration_streak": 1,
}
CARTPOLE = REPLAYING | {"env": "CartPole-v1"}
TAXI = REPLAYING | {"env": "Taxi"}  # it masks its actions
CATCH = REPLAYING | {"env": "glueq/Catch-v0"}  # it has images
