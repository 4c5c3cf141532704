"""Accuracy metrics, confidence intervals, A/B comparisons and drift detection."""
