"""Published Atari scores, as data. `NOTICE.md` has their sources."""
