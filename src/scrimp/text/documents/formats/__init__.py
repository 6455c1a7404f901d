"""Files that are translated in place: subtitles, message catalogues and tables."""
