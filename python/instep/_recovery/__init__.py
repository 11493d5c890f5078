"""When a run saves, stops and resumes, and what a survivor may save alone."""
