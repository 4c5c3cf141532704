"""The dashboard (live page): its HTTP routes and its time series."""
