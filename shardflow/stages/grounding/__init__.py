"""Stages for samples with queries and masklets, as `convert coco` and `convert ytvis` write them."""
