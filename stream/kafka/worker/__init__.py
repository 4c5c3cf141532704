"""The `nextapp serve` consumer: partition assignment, recovery, processing and maintenance."""
