"""Learners. Integers and arrays go in and rankings come out: no I/O and no clock."""
