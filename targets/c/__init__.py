"""--target c: C99 with no dependencies and no heap, built by the system's compiler."""
