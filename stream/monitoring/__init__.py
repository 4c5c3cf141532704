"""What a process observes of itself: counters, health, partitions and user activity, and their Prometheus export."""
