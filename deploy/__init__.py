"""Scripts that run a local deployment. They depend only on the standard library and an installed nextapp."""
