# metrics.csv alone.
