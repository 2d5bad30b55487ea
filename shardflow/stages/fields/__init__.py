"""How an edit reaches each kind of field, whether its value is a tensor or still `Pending` in a shard."""
