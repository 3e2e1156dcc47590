"""The classifier of ground, low objects, buildings and trees."""
