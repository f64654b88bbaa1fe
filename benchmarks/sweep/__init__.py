"""A sweep over widths and dtypes that looks for cliffs in kernel speed."""
