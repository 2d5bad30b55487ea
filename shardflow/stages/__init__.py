"""One file per stage. A stage never reads storage; `fields` lets it work on values not yet read."""
