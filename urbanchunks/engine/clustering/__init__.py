"""Fitting: the iteration loop, coresets, model selection and validity indices."""
