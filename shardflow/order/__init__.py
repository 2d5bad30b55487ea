"""Which item goes where in an epoch. Arithmetic only: a pure function of seed, epoch and position."""
