"""The bindings to the C++ library."""
