"""One adapter a framework; the only place for private framework APIs."""
