"""The `phmr` command line. Commands import what they need when they are called, so that `--help` starts quickly."""
