"""The typed records that the layers hand to one another."""
