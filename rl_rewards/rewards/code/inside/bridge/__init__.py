"""The bridge between the tests' process and the program's, which makes them behave as one.

An object crosses in one of three ways, which `translator` chooses:

- **Data is copied** (`copies`). It is rebuilt from a fixed table of types, so it never arrives with methods
  that the program wrote. A mutable copy keeps its identity, and is kept equal to its original (`sharing`).
- **Any other object stays where it is.** The other side gets a proxy, whose class mirrors the real one
  (`proxies`), and each use of it is a request (`endpoint`, `conversations`).
- **The tests' modules, and a library's functions and classes, go by name,** since the tests are trusted.

What a test sets up, such as a seed or a patch, goes ahead of the call (`surroundings`).

The program is not trusted. `operators` keeps it from seeing an expected value or deciding a comparison, and
`access` from reaching through what a test passed to it. Nor can its context manager suppress an error in a
block that asserts something.

Two things do not cross. A slice of an array does not stay a view of it across a call, and an asyncio object
works only in the process that made it.
"""
