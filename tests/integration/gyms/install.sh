# The list says it all: nothing here is built, or needs another version beside it.
