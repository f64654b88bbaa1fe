"""Templates, styles and scripts. This file makes them part of the wheel."""
