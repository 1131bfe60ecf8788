"""The parts that every job's page and pictures are made of."""
