"""The stored form of a dataset: tars, their index and the manifest."""
