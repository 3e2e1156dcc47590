"""Models, labelling passes, legends and the `Result` that `run.json` describes."""
