"""Running nnjit on other processors and systems, emulated on x86-64 Linux. docs/platforms.md explains it."""
