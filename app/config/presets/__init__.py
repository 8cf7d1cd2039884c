"""Each preset is a TOML file of settings, over the defaults in the settings structs."""
