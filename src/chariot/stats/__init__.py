"""Statistical estimators that operate on arrays and data frames, with no file I/O."""
