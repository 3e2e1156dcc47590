"""Task execution: the memory budget, dask schedulers, the monitor and progress."""
