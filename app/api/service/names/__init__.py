"""Names for models: making and moving them, with the checks, warming and inherited settings that a move needs."""
