"""What every other part builds on: argument checks, exact angles, tables and the state of torch."""
