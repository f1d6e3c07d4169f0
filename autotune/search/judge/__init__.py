"""What the replays and runs so far show. Everything here is a pure function of them."""
