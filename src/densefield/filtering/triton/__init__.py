"""The GPU back end. No kernel uses atomics, so results repeat to the bit and Triton's interpreter is a fair test."""
