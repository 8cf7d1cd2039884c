"""The native transport: typed messages over ZeroMQ (docs/protocol.md)."""
