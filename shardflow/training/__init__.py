"""A small video classifier, trained with DistributedDataParallel. It is there to be run, read and copied."""
