"""Settings: their schema, the presets, and the resolver that makes a `RunConfig` of them."""
