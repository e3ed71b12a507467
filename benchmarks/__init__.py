"""Sets tosaic beside ExecuTorch and the TFLite route. docs/benchmarks.md gives the method."""
