"""The building blocks of compiled models: numba configuration, SIMD vectors, containers and top-k selection."""
