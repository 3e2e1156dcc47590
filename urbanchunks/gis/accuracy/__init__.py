"""Reference data, and the confusion matrix of a label map against it."""
