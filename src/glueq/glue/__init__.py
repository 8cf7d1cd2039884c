"""The protocol between the three roles: spaces, messages, the state machine and its transports."""
