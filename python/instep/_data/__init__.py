"""Which batch each rank gets, and where a run stands in its data."""
