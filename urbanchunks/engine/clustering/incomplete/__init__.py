"""Rows with missing values, which are fitted and labelled by the values that they have."""
