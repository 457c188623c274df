"""Compare the code, the results and the times of two sides."""
