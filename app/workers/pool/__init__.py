"""An HTTP process's side of the workers: starting them, linking to them, and routing jobs."""
