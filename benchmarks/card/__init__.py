"""`make card`: all that a real GPU can tell about nnjit, in one command. docs/card.md explains it."""
