"""From overrides and YAML files to a complete config, and from that config to objects."""
