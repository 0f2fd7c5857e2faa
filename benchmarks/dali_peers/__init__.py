"""Stock DALI on the original files, at the fastest settings that a short search finds."""
