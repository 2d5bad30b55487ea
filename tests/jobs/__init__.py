"""Programs that tests start with torchrun. Each rank writes what it saw, and the test judges that."""
