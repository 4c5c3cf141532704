"""Dataset input and output: reads tabular event files, maps their columns to messages and sorts them by time."""
