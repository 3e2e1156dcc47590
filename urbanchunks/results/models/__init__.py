"""The model classes, and loading of `model.json`."""
