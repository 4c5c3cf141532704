"""The experiments of the thesis and of the WIME paper, and hyperparameter tuning, on any dataset."""
