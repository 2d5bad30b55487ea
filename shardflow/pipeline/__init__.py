"""From a source and its stages to batches: `plan` picks items, `reading` fetches, `executor` decodes."""
