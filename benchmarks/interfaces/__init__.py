"""Every public function, timed in every way that it can be called. See ``__main__``."""
